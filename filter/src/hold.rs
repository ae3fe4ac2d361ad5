//! This module reads and writes the spans of time that headers carry: a hold in milliseconds, and a
//! `grpc-timeout`. Admission parses them, and the worker writes `grpc-timeout` again with the time
//! held deducted.

use crate::Millis;

/// A request with a hold of 0 still waits this long for its actor to be looked up.
pub const LOOKUP_ONLY: Millis = 1000;

/// Parses a decimal number, and returns `None` unless it is all digits. A number that is too large
/// for a `u64` saturates, since a hold is capped anyway.
pub fn parse_number(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let push =
        |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
    Some(digits.iter().fold(0, push))
}

/// Parses a `grpc-timeout`, and returns `None` if it is malformed. The time is rounded down to
/// milliseconds, so that a hold never outlasts it.
pub fn parse_grpc_timeout(value: &[u8]) -> Option<Millis> {
    rouse_proto::parse_grpc_timeout(value)?.as_millis().try_into().ok()
}

/// Formats a `grpc-timeout` in the finest unit, from milliseconds up, that fits in eight digits.
/// The result is never 0, which some servers read as no limit.
pub fn format_grpc_timeout(timeout: Millis) -> String {
    const MOST: u64 = 99_999_999;
    let (per_unit, unit) = [(1, 'm'), (1000, 'S'), (60_000, 'M')]
        .into_iter()
        .find(|(per_unit, _)| timeout / per_unit <= MOST)
        .unwrap_or((3_600_000, 'H'));
    format!("{}{unit}", (timeout / per_unit).clamp(1, MOST))
}
