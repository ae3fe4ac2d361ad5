//! The manual: its links, its generated pages, and the commands and files in its guides.

use std::{collections::BTreeSet, fs, os::unix::fs::symlink};

use regex::Regex;
use rouse_tests::{
    guide::{Reader, blocks, pages},
    process::in_repository,
    run::Folder,
};

use crate::cli::run_rouse;

/// Makes a test for each guide that runs with nothing but Rouse and Python, and lists those guides.
macro_rules! follow_guides {
    ($($test:ident: $page:literal,)*) => {
        const FOLLOWED: &[&str] = &[$($page),*];
        $(
            #[tokio::test]
            async fn $test() {
                follow($page).await;
            }
        )*
    };
}

follow_guides! {
    the_guide_to_backends_works: "backend.md",
    the_guide_to_browsers_works: "browsers.md",
    the_guide_to_keeping_awake_works: "keeping-awake.md",
    the_guide_to_the_native_filter_works: "native.md",
    the_guide_to_operations_works: "operations.md",
    the_guide_to_an_envoy_of_ones_own_works: "own-envoy.md",
    the_guide_to_programs_works: "run.md",
    the_guide_to_sleep_works: "sleep.md",
    the_guide_to_the_status_page_works: "status-page.md",
    the_guide_to_troubleshooting_works: "troubleshooting.md",
}

async fn follow(page: &str) {
    let mut reader = Reader::on_own_network().await;
    for folder in ["dist", "envoy"] {
        symlink(in_repository(folder), reader.folder.path(folder)).unwrap();
    }
    reader.follow(&fs::read_to_string(in_repository("docs").join(page)).unwrap()).await;
}

#[test]
fn every_guide_that_shows_a_session_is_followed_by_a_test() {
    // The suites for containers and for Kubernetes follow their own guides.
    let elsewhere = ["docker.md", "kubernetes.md"];
    for page in pages() {
        let has_session =
            blocks(&fs::read_to_string(&page).unwrap()).any(|(marks, _)| marks == "console");
        let is_followed =
            FOLLOWED.iter().chain(&elsewhere).any(|name| page == in_repository("docs").join(name));
        assert_eq!(has_session, is_followed, "{}", page.display());
    }
}

fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

/// Returns the fragment that GitHub gives each of a page's headings.
fn anchors(page: &str) -> BTreeSet<String> {
    let anchor = |heading: &str| {
        let is_kept = |letter: &char| letter.is_alphanumeric() || "-_ ".contains(*letter);
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .chars()
            .filter(is_kept)
            .collect::<String>()
            .replace(' ', "-")
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading_and_the_readme_leads_to_every_page() {
    let link = Regex::new(r"\]\(([^)#]*)#?([^)]*)\)").unwrap();
    let (mut broken, mut unlisted) = (Vec::new(), BTreeSet::from_iter(pages()));
    for page in pages() {
        let is_readme = page == in_repository("README.md");
        for found in link.captures_iter(&prose(&fs::read_to_string(&page).unwrap())) {
            let (path, anchor) = (&found[1], &found[2]);
            let target = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let has_anchor = || anchors(&fs::read_to_string(&target).unwrap()).contains(anchor);
            if !(path.starts_with("https://")
                || target.exists() && (anchor.is_empty() || has_anchor()))
            {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
            unlisted.retain(|other| !is_readme || (*other != target && *other != page));
        }
    }
    assert_eq!((broken, unlisted), (Vec::new(), BTreeSet::new()));
}

#[tokio::test]
async fn the_generated_pages_are_up_to_date() {
    for (words, path) in [
        (["manual", "flags"], "docs/reference/flags.md"),
        (["manual", "keys"], "docs/reference/keys.md"),
        (["check", "--schema"], "docs/rouse.schema.json"),
    ] {
        let kept = fs::read_to_string(in_repository(path)).unwrap();
        assert!(run_rouse(&words).await.stdout == kept, "run `make generate` for {path}");
    }
}

#[tokio::test]
async fn every_rouse_command_in_the_manual_has_only_flags_that_exist() {
    let command =
        Regex::new(r"(?m)(?:^|`|\$ |&& |-- |sudo -u rouse )rouse ([a-z-]+)((?: [^ `\n#&|>]+)*)")
            .unwrap();
    let mut used = BTreeSet::new();
    for page in pages() {
        for found in command.captures_iter(&fs::read_to_string(page).unwrap()) {
            let words = found[2].split(' ').take_while(|word| *word != "--");
            let flags =
                words.filter(|word| word.starts_with("--")).flat_map(|word| word.split('=').next());
            used.extend(flags.map(|flag| (found[1].to_owned(), flag.to_owned())));
        }
    }
    assert!(used.len() > 20, "{used:?}");
    for (command, flag) in used {
        let help = run_rouse(&[&command, "--help"]).await.stdout;
        assert!(help.split_whitespace().any(|word| word == flag), "rouse {command} {flag}");
    }
}

#[tokio::test]
async fn every_rouse_yaml_in_the_manual_is_valid() {
    let is_whole_file = Regex::new(r"\A(actors|defaults|gateway):").unwrap();
    let mut files = vec![fs::read_to_string(in_repository("deploy/package/rouse.yaml")).unwrap()];
    for page in pages() {
        let page = fs::read_to_string(page).unwrap();
        files.extend(
            blocks(&page)
                .map(|(_, file)| file.to_owned())
                .filter(|file| is_whole_file.is_match(file)),
        );
    }
    assert!(files.len() > 15);
    for file in files {
        // This machine has none of the users and files that the examples name.
        let is_elsewhere =
            |line: &&str| ["user:", "env_file:"].iter().any(|key| line.trim().starts_with(key));
        let folder = Folder::with(
            &file.lines().filter(|line| !is_elsewhere(line)).collect::<Vec<_>>().join("\n"),
        );
        folder.write("waiting.html", "");
        let checked = folder.finish(&["check"]).await;
        assert!(checked.succeeded, "{file}\n{}", checked.stderr);
    }
}
