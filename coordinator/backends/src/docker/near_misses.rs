//! This module finds labels that were meant for Rouse, and that it does not read. Without a word
//! from Rouse, a container with `rouse.enable=true` would just never sleep.

use std::collections::BTreeMap;

use rouse_catalog::LABEL_KEYS;

use super::discovery::PREFIX;

const ENABLED: &str = "rouse.enabled";
/// A key that differs from one of Rouse's by at most this many letters is taken for a slip.
const MOST_SLIPS: usize = 2;
/// Longer keys are not compared, since they cannot be near any of Rouse's.
const LONGEST_KEY: usize = 40;

/// Returns a remark on the first of a container's labels that nearly matches one of Rouse's.
pub fn near_miss(labels: &BTreeMap<String, String>, is_enabled: bool) -> Option<String> {
    let is_clear = |value: &str| ["true", "false"].contains(&value.trim().to_lowercase().as_str());
    match labels.get(ENABLED) {
        Some(value) if !is_clear(value) => {
            return Some(format!("write true or false for the label {ENABLED}"));
        }
        // A container that is turned off on purpose needs no remark.
        Some(_) if !is_enabled => return None,
        _ => {}
    }
    let known =
        || ["enabled", "name"].into_iter().chain(LABEL_KEYS).map(|key| format!("{PREFIX}{key}"));
    let may_be_near = |key: &&String| key.len() <= LONGEST_KEY && !key.starts_with("com.docker.");
    labels.keys().filter(may_be_near).find_map(|key| {
        let written = key.trim().to_lowercase();
        let (slips, nearest) =
            known().map(|own| (strsim::osa_distance(&written, &own), own)).min()?;
        let is_meant = written.starts_with("rouse") || is_enabled || nearest == ENABLED;
        match *key == nearest {
            true if is_enabled => None,
            true => Some(format!("it has the label {key}, but not {ENABLED}=true")),
            false if slips <= MOST_SLIPS && is_meant => {
                Some(format!("Rouse does not read the label {key}; write {nearest}"))
            }
            false => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_named_and_another_tools_label_is_not() {
        let remark = |text: &str| {
            let pairs = text.split(' ').filter_map(|label| label.split_once('='));
            let labels = pairs.map(|(key, value)| (key.into(), value.into())).collect();
            near_miss(&labels, text.contains("rouse.enabled=true")).unwrap_or_default()
        };
        for (labels, said) in [
            ("rouse.enable=true rouse.hosts=a", "rouse.enable; write rouse.enabled"),
            ("Rouse_Enabled=true", "write rouse.enabled"),
            ("ruose.enabled=true", "write rouse.enabled"),
            ("rouse.enabled=yes", "write true or false"),
            ("rouse.idle=5m", "but not rouse.enabled=true"),
            ("rouse.enabled=true rouse.max-awake=1", "write rouse.max_awake"),
            ("rouse.enabled=true rouse.host=a", "write rouse.hosts"),
        ] {
            assert!(remark(labels).contains(said), "{labels}: {}", remark(labels));
        }
        for labels in [
            "traefik.enable=true",
            "house.name=a",
            "rouse.enabled=false rouse.idle=5m",
            "rouse.enabled=true rouse.port=80",
        ] {
            assert_eq!(remark(labels), "", "{labels}");
        }
    }
}
