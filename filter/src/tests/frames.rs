//! These tests cover the reader of WebSocket frames, with its input split in every way.

use super::*;
use crate::{
    frames::FrameReader,
    tunnels::{Sender, Traffic},
};

/// Returns a frame with this first byte. Its payload looks like pings, which must not mislead.
pub fn frame(sender: Sender, first_byte: u8, length: usize) -> Vec<u8> {
    let mask = if sender == Sender::Client { 0x80 } else { 0 };
    let mut bytes = vec![first_byte];
    match length {
        ..126 => bytes.push(mask | length as u8),
        126..65_536 => bytes.extend([&[mask | 126][..], &(length as u16).to_be_bytes()].concat()),
        _ => bytes.extend([&[mask | 127][..], &(length as u64).to_be_bytes()].concat()),
    }
    bytes.extend([0x89, mask].into_iter().cycle().take(length + if mask > 0 { 4 } else { 0 }));
    bytes
}

fn read(reader: &mut FrameReader, part: &[u8]) -> Traffic {
    reader.read(part.len(), |offset, length| part[offset..offset + length].to_vec())
}

/// Generates a sender's valid frames, as their bytes and the kind of each byte's frame.
fn frames(lengths: &'static [usize]) -> impl Strategy<Value = (Sender, Vec<u8>, Vec<Traffic>)> {
    use prop::sample::select;
    let control = (select(&[0x88, 0x89, 0x8a][..]), select(&[0, 2, 9][..]), Just(Traffic::Control));
    let data =
        (select(&[0x81, 0x82, 0x01, 0x00, 0x80, 0xc1][..]), select(lengths), Just(Traffic::Data));
    let frames = prop::collection::vec(prop_oneof![control, data], 1..5);
    (select(&[Sender::Client, Sender::Actor][..]), frames).prop_map(|(sender, frames)| {
        let (mut bytes, mut kinds) = (Vec::new(), Vec::new());
        for (first_byte, length, kind) in frames {
            bytes.extend(frame(sender, first_byte, length));
            kinds.resize(bytes.len(), kind);
        }
        (sender, bytes, kinds)
    })
}

#[track_caller]
fn assert_reads(sender: Sender, bytes: &[u8], kinds: &[Traffic], cuts: &[usize]) {
    let (reader, mut start) = (&mut FrameReader::new(sender), 0);
    for end in cuts.iter().copied().chain([bytes.len()]) {
        let expected = kinds[start..end].iter().copied().max().unwrap_or(Traffic::Nothing);
        assert_eq!(read(reader, &bytes[start..end]), expected, "{start}..{end} of {cuts:?}");
        start = end;
    }
    assert_eq!(read(reader, &frame(sender, 0x89, 0)), Traffic::Control, "it has kept its place");
}

#[test]
fn each_part_is_what_its_frames_are_wherever_one_cut_falls_or_if_every_byte_comes_alone() {
    for_all(frames(&[0, 1, 125, 126, 130]), |(sender, bytes, kinds)| {
        (0..=bytes.len()).for_each(|cut| assert_reads(sender, &bytes, &kinds, &[cut]));
        assert_reads(sender, &bytes, &kinds, &Vec::from_iter(0..bytes.len()));
    });
}

#[test]
fn a_short_stream_reads_the_same_under_every_set_of_cuts() {
    let (data, ping) = (frame(Sender::Client, 0x81, 1), frame(Sender::Client, 0x89, 0));
    let kinds = [vec![Traffic::Data; data.len()], vec![Traffic::Control; ping.len()]].concat();
    let bytes = [data, ping].concat();
    for set in 0..1 << bytes.len() {
        let cuts: Vec<_> = (0..bytes.len()).filter(|cut| set >> cut & 1 == 1).collect();
        assert_reads(Sender::Client, &bytes, &kinds, &cuts);
    }
}

#[test]
fn long_frames_read_the_same_under_any_cuts_and_little_of_them_is_copied() {
    let cuts = prop::collection::vec(prop_oneof![0..16usize, 0..200_000usize], 0..6);
    for_all((frames(&[1000, 1021, 65_535, 65_536]), cuts), |((sender, bytes, kinds), mut cuts)| {
        cuts.iter_mut().for_each(|cut| *cut %= bytes.len());
        cuts.sort_unstable();
        assert_reads(sender, &bytes, &kinds, &cuts);
    });
    let (bytes, mut copied) = (frame(Sender::Actor, 0x82, 1 << 20), 0);
    FrameReader::new(Sender::Actor).read(bytes.len(), |offset, length| {
        copied += length;
        bytes[offset..offset + length].to_vec()
    });
    assert!(copied <= 1024, "{copied}");
}

#[test]
fn a_malformed_frame_is_data_and_so_is_all_that_follows() {
    let reserved_opcodes: [&[u8]; 2] = [&[0x83, 0x80], &[0x8b, 0x80]];
    let odd_control_frames: [&[u8]; 4] = [&[0x09, 0x80], &[0xc9, 0x80], &[0x89, 0xfe], &[0x89, 0]];
    let too_long: &[u8] = &[0x82, 0xff, 0x80];
    for start in reserved_opcodes.into_iter().chain(odd_control_frames).chain([too_long]) {
        let reader = &mut FrameReader::new(Sender::Client);
        assert_eq!(read(reader, start), Traffic::Data, "{start:x?}");
        for _ in 0..3 {
            assert_eq!(read(reader, &frame(Sender::Client, 0x89, 0)), Traffic::Data, "{start:x?}");
        }
    }
}

#[test]
fn any_bytes_are_traffic_and_read_the_same_whole_or_cut() {
    let likely = prop::sample::select(&[0x89, 0x8a, 0x81, 0, 1, 0x7e, 0x7f, 0xff][..]);
    for_all(prop::collection::vec(prop_oneof![4 => likely, 1 => any::<u8>()], 1..24), |bytes| {
        let whole = read(&mut FrameReader::new(Sender::Actor), &bytes);
        assert_ne!(whole, Traffic::Nothing);
        for (first, second) in (0..bytes.len()).map(|cut| bytes.split_at(cut)) {
            let reader = &mut FrameReader::new(Sender::Actor);
            assert_eq!(read(reader, first).max(read(reader, second)), whole);
        }
    });
}
