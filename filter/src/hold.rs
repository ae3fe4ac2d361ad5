//! The ways in which a span of time is written.

use crate::Millis;

/// How long a request with a hold of 0 waits for the lookup.
pub const LOOKUP_ONLY: Millis = 1000;

const DAY: Millis = 86_400_000;

/// `250ms`, `2s`, `5m`, up to a day.
pub fn parse_duration(text: &str) -> Option<Millis> {
    let millis = humantime::parse_duration(text).ok()?.as_millis();
    Millis::try_from(millis).ok().filter(|millis| *millis <= DAY)
}

/// Digits only. A number too large to hold saturates, since it is capped anyway.
pub fn parse_number(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let push =
        |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
    Some(digits.iter().fold(0, push))
}

/// Rounded down, so that a hold never outlasts it.
pub fn parse_grpc_timeout(value: &[u8]) -> Option<Millis> {
    rouse_proto::parse_grpc_timeout(value)?.as_millis().try_into().ok()
}

/// In the finest unit that fits eight digits. Never 0, which some servers read as no limit.
pub fn format_grpc_timeout(timeout: Millis) -> String {
    const MOST: u64 = 99_999_999;
    let (per_unit, unit) = [(1, 'm'), (1000, 'S'), (60_000, 'M')]
        .into_iter()
        .find(|(per_unit, _)| timeout / per_unit <= MOST)
        .unwrap_or((3_600_000, 'H'));
    format!("{}{unit}", (timeout / per_unit).clamp(1, MOST))
}
