//! This module tells a WebSocket's data from its control frames, such as pings, by reading only the
//! frames' headers. `worker::tunnelling` keeps one [`FrameReader`] for each direction.
//!
//! The reader changes nothing and holds nothing back. Once it has met a malformed frame it cannot
//! know where the next one starts, so all that follows counts as data.

use crate::tunnels::{Sender, Traffic};

/// The reader fetches this many bytes to read a header, which copies little of a large frame.
const SHORT_WINDOW: usize = 512;
/// The reader fetches this many bytes in a run of small frames, since each fetch is a call to Envoy.
const LONG_WINDOW: usize = 16 << 10;
const FINAL: u8 = 0x80;
const MASKED: u8 = 0x80;
const CLOSE: u8 = FINAL | 8;
const PONG: u8 = FINAL | 10;
/// The longest payload whose length fits in a header's second byte, as a control frame's must.
const LONGEST_SHORT_PAYLOAD: u8 = 125;

/// The position in one direction of a WebSocket.
#[derive(Debug)]
pub struct FrameReader {
    sender: Sender,
    state: State,
    /// Whether the current frame is data or a control frame.
    frame: Traffic,
    has_closed: bool,
}

/// What the next byte is.
#[derive(Clone, Copy, Debug)]
enum State {
    /// The byte starts a frame, and has its flags and its opcode.
    Opcode,
    /// The byte has the mask's flag, and the length or the size of the length.
    ShortLength,
    /// The byte belongs to an extended length, of which `read` has come and `bytes_left` have not.
    LongLength { read: u64, bytes_left: u8 },
    /// The byte is one of this many that are left of the mask's key and the payload.
    Payload(u64),
    /// The bytes are no frames, or no valid ones.
    Unframed,
}

impl FrameReader {
    /// Returns a reader at the start of a WebSocket.
    pub fn new(sender: Sender) -> Self {
        Self { sender, state: State::Opcode, frame: Traffic::Data, has_closed: false }
    }

    /// Returns a reader for a TCP connection, all of whose bytes are data.
    pub fn unframed(sender: Sender) -> Self {
        Self { state: State::Unframed, ..Self::new(sender) }
    }

    /// Returns whether the sender has begun a Close frame.
    pub fn has_closed(&self) -> bool {
        self.has_closed
    }

    /// Goes through the next `size` bytes, and returns the most significant kind of traffic in them.
    /// `fetch` returns a copy of some of them, given an offset and a length.
    pub fn read(&mut self, size: usize, mut fetch: impl FnMut(usize, usize) -> Vec<u8>) -> Traffic {
        let (mut offset, mut traffic) = (0, Traffic::Nothing);
        let (mut window, mut window_start) = (Vec::new(), 0);
        while offset < size {
            match self.state {
                State::Unframed => return Traffic::Data,
                State::Payload(left) => {
                    let skipped = usize::try_from(left).unwrap_or(usize::MAX).min(size - offset);
                    self.state = payload_of(left - skipped as u64);
                    offset += skipped;
                }
                State::Opcode | State::ShortLength | State::LongLength { .. } => {
                    if offset >= window_start + window.len() {
                        let is_run =
                            offset > 0 && offset < window_start + window.len() + SHORT_WINDOW;
                        let length = if is_run { LONG_WINDOW } else { SHORT_WINDOW };
                        (window, window_start) = (fetch(offset, length.min(size - offset)), offset);
                    }
                    let run = self
                        .data_frames_in(window.get(offset - window_start..).unwrap_or_default());
                    if run > 0 {
                        (self.state, self.frame) = (State::Payload(run as u64), Traffic::Data);
                        continue;
                    }
                    let next = window.get(offset - window_start).and_then(|byte| self.after(*byte));
                    if next.is_none() {
                        self.frame = Traffic::Data;
                    }
                    self.state = next.unwrap_or(State::Unframed);
                    offset += 1;
                }
            }
            traffic = traffic.max(self.frame);
        }
        traffic
    }

    /// Returns the total size of the data frames under 64 KiB that come next, as far as `bytes` has
    /// their headers. This only saves time: [`Self::after`] reads any header, a byte at a time.
    fn data_frames_in(&self, bytes: &[u8]) -> usize {
        let State::Opcode = self.state else { return 0 };
        let (mask, key) = if self.sender == Sender::Client { (MASKED, 4) } else { (0, 0) };
        let mut total = 0;
        while let Some(&[first, second, high, low]) = bytes.get(total..total + 4) {
            total += match second ^ mask {
                _ if !is_data(first) => break,
                length @ ..=LONGEST_SHORT_PAYLOAD => 2 + key + usize::from(length),
                126 => 4 + key + usize::from(u16::from_be_bytes([high, low])),
                _ => break,
            };
        }
        total
    }

    /// Returns the state that follows one byte of a header, or `None` if the header is malformed.
    fn after(&mut self, byte: u8) -> Option<State> {
        let is_masked = self.sender == Sender::Client;
        let payload = |length: u64| payload_of(length + if is_masked { 4 } else { 0 });
        match self.state {
            State::Opcode => {
                self.frame = match byte {
                    CLOSE..=PONG => Traffic::Control,
                    _ if is_data(byte) => Traffic::Data,
                    _ => return None,
                };
                self.has_closed |= byte == CLOSE;
                Some(State::ShortLength)
            }
            State::ShortLength => match byte & !MASKED {
                _ if (byte & MASKED != 0) != is_masked => None,
                length @ ..=LONGEST_SHORT_PAYLOAD => Some(payload(length.into())),
                _ if self.frame == Traffic::Control => None,
                126 => Some(State::LongLength { read: 0, bytes_left: 2 }),
                _ => Some(State::LongLength { read: 0, bytes_left: 8 }),
            },
            State::LongLength { bytes_left: 8, .. } if byte >= 0x80 => None,
            State::LongLength { read, bytes_left } => {
                let read = read << 8 | u64::from(byte);
                Some(match bytes_left - 1 {
                    0 => payload(read),
                    bytes_left => State::LongLength { read, bytes_left },
                })
            }
            State::Payload(_) | State::Unframed => None,
        }
    }
}

/// Returns whether this byte starts a data frame. An extension such as compression may set any of
/// such a frame's flags.
fn is_data(first_byte: u8) -> bool {
    first_byte & 0x0f <= 2
}

fn payload_of(bytes_left: u64) -> State {
    if bytes_left == 0 { State::Opcode } else { State::Payload(bytes_left) }
}
