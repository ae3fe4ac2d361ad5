//! This module defines the value of `--intercept-ports`, on which gateways and coordinators have to
//! agree. A gateway listens at each port, and a coordinator gives each to one port of a Service.

use std::{fmt, ops::RangeInclusive, str::FromStr};

/// The most ports in a range. Their assignments have to fit in one ConfigMap.
const MOST_PORTS: usize = 4000;

/// The gateways' ports for intercepted calls.
///
/// Envoy has to know a port's protocol before it reads anything, since some servers speak first. So
/// the even ports take HTTP and the odd ones take TCP, which stays so when the range is widened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterceptPorts(RangeInclusive<u16>);

impl InterceptPorts {
    /// Returns whether the gateways take HTTP at this port, and not plain TCP.
    pub fn takes_http(port: u16) -> bool {
        port.is_multiple_of(2)
    }

    /// Returns the ports that take HTTP, or else those that take plain TCP.
    pub fn of_kind(&self, is_http: bool) -> impl Iterator<Item = u16> + use<> {
        self.0.clone().filter(move |port| Self::takes_http(*port) == is_http)
    }

    /// Returns whether the port is in the range.
    pub fn contains(&self, port: u16) -> bool {
        self.0.contains(&port)
    }
}

impl FromStr for InterceptPorts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = text.split_once('-').and_then(|(first, last)| {
            Some(first.trim().parse::<u16>().ok()?..=last.trim().parse().ok()?)
        });
        let range =
            range.filter(|range| *range.start() > 0 && (2..=MOST_PORTS).contains(&range.len()));
        range
            .map(Self)
            .ok_or(format!("write FIRST-LAST, for 2 to {MOST_PORTS} ports, like 20000-20999"))
    }
}

impl fmt::Display for InterceptPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0.start(), self.0.end())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_has_ports_of_both_kinds_and_a_bad_one_is_refused() {
        let ports: InterceptPorts = " 7 - 10".parse().unwrap();
        assert_eq!(
            [true, false].map(|is_http| ports.of_kind(is_http).collect::<Vec<_>>()),
            [[8, 10], [7, 9]]
        );
        for bad in ["", "7", "7-7", "9-7", "0-9", "1-4001", "65535-65536", "7:9", "7–9"] {
            assert!(bad.parse::<InterceptPorts>().unwrap_err().contains("FIRST-LAST"), "{bad}");
        }
    }
}
