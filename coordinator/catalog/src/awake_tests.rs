//! These tests cover when windows are open: across midnight, overlaps and changes of the clocks.

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::*;

fn awake(windows: Value) -> Awake {
    serde_json::from_value(windows).unwrap()
}

fn at(time: &str) -> Timestamp {
    time.parse().unwrap()
}

fn next(awake: &Awake, time: &str) -> String {
    awake.next_span(at(time)).unwrap().to_string()
}

#[test]
fn a_window_is_open_from_its_start_until_just_before_its_end_and_may_cross_midnight() {
    let nights = awake(json!([{"cron": "0 22 * * FRI", "for": "4h"}]));
    let start = Some(at("2027-01-01T22:00Z"));
    for (time, opened) in [
        ("2027-01-01T21:59:59.999Z", None),
        ("2027-01-01T22:00Z", start),
        ("2027-01-01T22:00:00.5Z", start),
        ("2027-01-02T01:59:59.999Z", start),
        ("2027-01-02T02:00Z", None),
        ("2027-01-02T22:30Z", None),
    ] {
        assert_eq!(nights.opened(at(time)), opened, "{time}");
    }
    let span = "Fri 2027-01-08 22:00 UTC to Sat 2027-01-09 02:00 UTC";
    assert_eq!(next(&nights, "2027-01-02T02:00Z"), span);
}

#[test]
fn windows_that_overlap_or_meet_end_together_and_the_newest_start_counts() {
    let all = awake(json!([
        {"cron": "0 8 * * *", "for": "4h", "zone": "Europe/Berlin"},
        {"cron": "0 9 * * *", "for": "30m"},
        {"cron": "0 20 * * *", "for": "90s", "zone": "Asia/Tokyo"},
    ]));
    assert_eq!(all.opened(at("2027-01-04T09:10Z")), Some(at("2027-01-04T09:00Z")));
    assert_eq!(all.opened(at("2027-01-04T09:40Z")), Some(at("2027-01-04T07:00Z")));
    let span = "Mon 2027-01-04 08:00 CET to Mon 2027-01-04 12:01:30 CET";
    assert_eq!([next(&all, "2027-01-04T03:00Z"), next(&all, "2027-01-04T09:10Z")], [span, span]);
    let endless = awake(json!([{"cron": "* * * * *", "for": "2m"}]));
    assert!(next(&endless, "2027-01-04T03:00Z").ends_with("with no end in sight"));
}

#[test]
fn a_window_follows_the_local_clock_and_opens_once_on_the_days_that_it_changes() {
    let office = awake(json!([{"cron": "0 8 * * *", "for": "1h", "zone": "Europe/Berlin"}]));
    assert!(office.opened(at("2027-03-27T07:00Z")).is_some());
    assert!(office.opened(at("2027-03-28T06:00Z")).is_some());
    assert!(office.opened(at("2027-03-28T07:00Z")).is_none());

    let night = awake(json!([{"cron": "30 2 * * *", "for": "20m", "zone": "Europe/Berlin"}]));
    for (day, opening) in [("2027-03-28", "01:00"), ("2027-10-31", "00:30")] {
        let minute = |count| at(&format!("{day}T00:00Z")) + SignedDuration::from_mins(count);
        let open: Vec<_> = (-120..600).filter_map(|count| night.opened(minute(count))).collect();
        assert_eq!(open, [at(&format!("{day}T{opening}Z")); 20], "{day}");
    }
}

#[test]
fn a_window_is_open_exactly_when_the_next_span_says_so() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let crons = ["30 2 * * *", "*/20 * * * *", "0 0 * * *", "15 1-3 * * 0", "0,30 2 * * *"];
    let zones = ["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "UTC"];
    let changes = ["2027-03-28", "2027-10-31", "2027-04-04", "2027-09-05", "2027-10-03"];
    for _ in 0..2000 {
        let (cron, zone) = (rng.choice(crons).unwrap(), rng.choice(zones).unwrap());
        let one = awake(json!([{"cron": cron, "for": "10m", "zone": zone}]));
        let day = at(&format!("{}T00:00Z", rng.choice(changes).unwrap()));
        let time = day + SignedDuration::from_millis(rng.i64(-36_000_000..20_000_000));
        let OpenSpan { start, end } = one.next_span(time).unwrap();
        let (start, end) = (start.timestamp(), end.unwrap().timestamp());
        assert_eq!(one.opened(time).is_some(), start <= time, "{cron} {zone} {time}");
        assert_eq!(
            [one.opened(start), one.opened(end)],
            [Some(start), None],
            "{cron} {zone} {time}"
        );
    }
}

#[test]
fn a_mistake_is_named_with_an_example() {
    let window = |cron, length, zone| json!([{"cron": cron, "for": length, "zone": zone}]);
    for (value, said) in [
        (window("0 25 * * *", "1h", "UTC"), r#"like "0 8 * * 1-5""#),
        (window("0 0 8 * * 1-5", "1h", "UTC"), "`0 0 8 * * 1-5` has 6 fields"),
        (window("0 22-6 * * *", "1h", "UTC"), "22-23,0-6"),
        (window("@reboot", "1h", "UTC"), "`awake: always`"),
        (window("CRON_TZ=UTC 0 8 * * *", "1h", "UTC"), "under `zone`"),
        (window("", "1h", "UTC"), "write minute, hour"),
        (window("0 0 30 2 *", "1h", "UTC"), "never comes"),
        (window("@daily", "10", "UTC"), "like 30m, 10h or 5d"),
        (window("@daily", "0s", "UTC"), "from a second"),
        (window("@daily", "5M", "UTC"), "M means months"),
        (window("@daily", "1h", "Berlin"), "like Europe/Berlin"),
        (window("@daily", "1h", "../../etc/passwd"), "is no time zone"),
        (json!([{"cron": "@daily"}]), "`for`"),
        (json!(vec![json!({"cron": "@daily", "for": "1h"}); 33]), "at most 32"),
        (json!({"cron": "@daily", "for": "1h"}), "or a list like"),
        (json!(true), "write always"),
    ] {
        let error = serde_json::from_value::<Awake>(value.clone()).unwrap_err().to_string();
        assert!(error.contains(said), "{value}: {error}");
    }
}
