//! Programs that run as other users. The accounts are made up, in a namespace of the test's own.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use rouse_proto::Reason;
use rouse_tests::{process::rouse, run::Folder};

/// Answers with who and where it is. It is Perl, since any user can run the system's own.
const WHOAMI: &str = r#"exec /usr/bin/perl -MIO::Socket::INET -e '
$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ENV{PORT}", Listen => 9);
$body = `id; pwd; env | sort; echo again >/dev/stdout`; print "listening\n"; close STDOUT;
while ($client = $server->accept) {
  while (<$client>) { next if /\S/; print $client "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n$body"; last }
  close $client;
}'"#;

#[tokio::test]
async fn each_person_has_their_own_account_and_cannot_reach_anothers_program_or_output() {
    let folder = Folder::with(
        "coordinator: { operator_token_file: token }
actors:
  lab/{name}: { command: [../../whoami], user: '{name}', dir: '~', env_file: ~/.env }
  staff: { command: 'echo reopened >/dev/stdout; ./whoami', user: 'ann:staff' }
  spy: { command: ./spy, user: bo, ready: exit }",
    );
    let home = |name: &str| folder.path(format!("homes/{name}")).canonicalize().unwrap();
    for name in ["ann", "bo", "sneak", "daemon"] {
        folder.write(&format!("homes/{name}/.env"), "OWN=$USER:${ENVOY_BIN:-none}");
    }
    let users = [("root", 0), ("daemon", 1), ("ann", 2001), ("bo", 2002), ("sneak", 2003)];
    let entry = |(name, id)| {
        format!(
            "{name}:x:{id}:{id}::{}:/bin/sh\n",
            home(if id == 0 { "daemon" } else { name }).display()
        )
    };
    folder.write("passwd", &users.map(entry).concat());
    folder.write("group", "ann:x:2001:\nstaff:x:3000:bo\nvideo:x:44:ann\n");
    folder.write("token", "s3cr3t");
    fs::remove_file(home("sneak").join(".env")).unwrap();
    symlink(home("ann").join(".env"), home("sneak").join(".env")).unwrap();
    folder.write_script("whoami", WHOAMI);
    folder.write_script(
        "spy",
        "export ROUSE_ADMIN=$(cat admin) ROUSE_COORDINATOR=$(cat grpc)
         ./rouse logs lab/ann; ./rouse sleep lab/ann; ./rouse why lab/ann; ls state
         echo WITH THE TOKEN; export ROUSE_OPERATOR_TOKEN_FILE=token
         ./rouse logs lab/ann && ./rouse sleep --force lab/ann",
    );
    fs::copy(rouse("run").get_program(), folder.path("rouse")).unwrap();
    fs::set_permissions(folder.path(""), PermissionsExt::from_mode(0o755)).unwrap();
    let ann = home("ann");

    let is_root = rustix::process::geteuid().is_root();
    let as_root: &[&str] = if is_root { &[] } else { &["--map-auto", "--map-root-user"] };
    let script = "mount --bind passwd /etc/passwd && mount --bind group /etc/group && exec \"$@\"";
    let wrapper = [&["unshare", "--mount"], as_root, &["sh", "-c", script, "-"]].concat();
    let run = folder.run_under(&wrapper, &[]).await;

    let seen = run.get("lab/ann").path("/private-path").send().await.text();
    let expected = [
        "uid=2001(ann) gid=2001(ann) groups=2001(ann),44(video)\n".into(),
        format!("\n{0}\nHOME={0}\n", ann.display()),
        "\nOWN=ann:none\n".into(),
        "\nUSER=ann\n".into(),
    ];
    assert!(expected.iter().all(|part| seen.contains(part)), "{seen}");
    assert!(!seen.contains("ENVOY_BIN") && !seen.contains("ROUSE_SECRET"), "{seen}");
    assert!(
        run.get("lab/bo")
            .send()
            .await
            .text()
            .starts_with("uid=2002(bo) gid=2002 groups=2002,3000(staff)")
    );
    assert!(run.get("staff").send().await.text().starts_with("uid=2001(ann) gid=3000(staff)"));
    run.until_printed(&["logs", "staff"], &["reopened"]).await;
    for name in ["root", "daemon", "0", "1", "nobody", "cy"] {
        run.get(&format!("lab/{name}")).send().await.assert_refused(Reason::ActorNotFound);
    }
    run.get("lab/sneak").send().await.assert_refused(Reason::ActorFailed);
    run.until_printed(&["why", "lab/sneak"], &["symbolic link"]).await;

    run.until_printed(&["why", "lab/ann"], &["/private-path", "listening"]).await;
    let info: serde_json::Value = serde_json::from_str(&run.folder.read("state/run.json")).unwrap();
    ["admin", "grpc"].iter().for_each(|port| run.folder.write(port, info[port].as_str().unwrap()));
    run.command(&["wake", "spy"]).await;
    let said = run.until_printed(&["logs", "spy"], &["lab/ann went to sleep"]).await;
    let (without, with) = said.split_once("WITH THE TOKEN").unwrap();
    let refusals = ["403", "only an operator", "lab/ann: awake", "Permission denied"];
    assert!(refusals.iter().all(|part| without.contains(part)), "{said}");
    assert!(!without.contains("listening") && !without.contains("/private-path"), "{said}");
    assert!(with.contains("listening"), "{said}");
}
