use rouse_proto::Reason;

use super::*;
use crate::{
    headers::ResponseHead,
    hold,
    local_reply::{LocalReply, ReplyForm},
    replay_header::ReplayHeader,
    wire,
};

#[test]
fn a_map_survives_the_hosts_format_and_a_cut_one_yields_a_prefix() {
    for_all((prop::collection::vec((bytes(), bytes()), 0..5), 0..200usize), |(pairs, cut)| {
        let read =
            |bytes| wire::pairs(bytes).map(|(k, v)| (k.to_vec(), v.to_vec())).collect::<Vec<_>>();
        let whole = wire::serialize_pairs(&pairs);
        assert_eq!(read(&whole), pairs);
        assert!(pairs.starts_with(&read(&whole[..cut.min(whole.len())])));
    });
}

#[test]
fn whatever_is_read_from_junk_lies_within_it() {
    for_all(
        prop::collection::vec(prop_oneof![Just(0), Just(1), Just(255)], 0..40),
        |junk: Vec<u8>| {
            assert!(
                wire::pairs(&junk).map(|(k, v)| k.len() + v.len()).sum::<usize>() <= junk.len()
            );
            assert!(ReplayHeader::parse(&junk).is_none());
        },
    );
}

#[test]
fn a_grpc_timeout_is_never_lengthened_or_zero() {
    for_all(prop_oneof![0..10_000u64, 0..1u64 << 50], |timeout| {
        let written = hold::parse_grpc_timeout(hold::format_grpc_timeout(timeout).as_bytes());
        assert!((1..=timeout.max(1)).contains(&written.unwrap()));
        assert!(!(1..100_000_000).contains(&timeout) || written == Some(timeout));
    });
}

#[test]
fn a_replay_header_keeps_every_deadline() {
    for_all(
        (1..60_000u64, prop::option::of(0..1u64 << 40), 0..5u8),
        |(hold, grpc_deadline, replays)| {
            let sent = ActorRequest { grpc_deadline, replays, ..request_holding(hold) };
            let replay_header =
                ReplayHeader::parse(ReplayHeader::write(&sent, "10.0.0.1:80").as_bytes()).unwrap();
            let got = replay_header.into_replay(NOW + 5);
            assert_eq!(
                (got.arrived, got.deadline, got.grpc_deadline),
                (NOW, sent.deadline, grpc_deadline)
            );
            assert_eq!(got.replays, replays + 1);
        },
    );
}

#[test]
fn every_refusal_is_valid_json_or_a_grpc_status() {
    for &reason in Reason::ALL {
        let problem: Value =
            serde_json::from_str(&LocalReply::new(reason, ReplyForm::Json, None, None).body)
                .unwrap();
        assert_eq!(
            (&problem["reason"], &problem["status"]),
            (&json!(reason.name()), &json!(reason.http_status()))
        );
        let grpc = LocalReply::new(reason, ReplyForm::Grpc, None, Some(5));
        assert_eq!((grpc.status, grpc.grpc_status), (200, Some(reason.grpc_status())));
        assert!(grpc.headers.contains(&("x-rouse-held-ms", "5".into())));
    }
}

#[test]
fn grpc_web_is_not_grpc_and_unfit_trace_headers_are_dropped() {
    let read = |name: &'static str, value: &'static [u8]| {
        RequestHead::read([(name.as_bytes(), value)].into_iter(), None)
    };
    assert!(read("content-type", b"application/grpc+proto").is_grpc);
    assert!(!read("content-type", b"application/grpc-web").is_grpc);
    assert_eq!(read("x-request-id", b" id ").trace_metadata(), [("x-request-id", b"id".to_vec())]);
    assert_eq!(read("x-request-id", b"\xff").trace_metadata(), []);
}

#[test]
fn only_the_stale_headers_make_a_response_stale() {
    let read = |name: &str| ResponseHead::read([(name.as_bytes(), &b"421"[..])].into_iter());
    assert!(read("x-rouse-stale").is_stale && read("x-ate-assignment-stale").is_stale);
    assert_eq!(read(":status"), ResponseHead::default());
}
