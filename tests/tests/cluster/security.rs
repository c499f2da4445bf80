//! What other pods can and can't do to a job.

use std::collections::BTreeSet;

use serde_json::json;

use crate::ENDLESS;
use crate::space::Space;

#[test]
fn only_the_jobs_certificate_reaches_its_parameters_and_no_secret_is_shown() {
    let space = Space::new();
    space.train("--job-name other --job-dir /shared/other --max-steps 1").expect(0, "");
    let job = space.spawn(&format!("{ENDLESS} --log-level debug"));
    let status = space.await_team(2, 2);
    let server = &status["processes"][1];
    assert_eq!(server["pod"], "census-ps-0");

    // It is even given the token.
    space.upload(env!("CARGO_BIN_EXE_test-probe").as_ref());
    let volumes = ["census", "other"]
        .map(|job| json!({"name": job, "secret": {"secretName": format!("{job}-credentials")}}));
    let mounts =
        ["census", "other"].map(|job| json!({"name": job, "mountPath": format!("/{job}")}));
    space.start_pod("stranger", json!({"volumes": volumes, "mounts": mounts}));
    for (folders, gets_in) in [
        ("", false),
        ("/census", false),
        ("/census /other", false),
        ("/other /other", false),
        ("/census /census", true),
    ] {
        let probe = format!(
            "GRADHIVE_TOKEN=$(cat /census/token) ./test-probe {} {folders}",
            server["addr"].as_str().unwrap()
        );
        assert_eq!(
            space.shell("stranger", &probe, b""),
            format!("read: {gets_in}, write heard: {gets_in}\n").as_bytes(),
            "{folders}"
        );
    }

    space.kubectl("wait pod -l gradhive/job=census --for condition=Ready --timeout 900s");
    let as_master = format!("--as system:serviceaccount:{}:census-master", space.name);
    let rights = space.kubectl(&format!("auth can-i --list {as_master}"));
    let rights = BTreeSet::from_iter(
        rights
            .lines()
            .filter(|line| !line.starts_with([' ', 'R']) && !line.starts_with("self"))
            .map(|line| Vec::from_iter(line.split_whitespace()).join(" ")),
    );
    assert_eq!(
        rights,
        [
            "pods [] [] [create delete list watch]",
            "secrets [] [] [create]",
            "secrets [] [census-credentials] [get]",
            "configmaps [] [census-master] [get]",
            "events [] [] [list]"
        ]
        .map(str::to_owned)
        .into()
    );
    space.shell(
        "census-worker-0",
        "test $(id -u) = 65532 -a ! -e /var/run/secrets/kubernetes.io",
        b"",
    );

    let secrets = String::from_utf8(space.shell(
        "stranger",
        "cat /census/token; echo; sed -n 2p /census/tls.key",
        b"",
    ))
    .unwrap();
    let shown = space.kubectl("get jobs,pods,configmaps,events -o yaml")
        + &space.gradhive("logs census").expect(0, "").stdout;
    let stored = String::from_utf8_lossy(&space.shell(
        "shelf",
        "cat job/logs/* job/*.* job/token 2>&1 || true",
        b"",
    ))
    .into_owned();
    assert!(
        secrets.lines().count() == 2
            && secrets.lines().all(|secret| !shown.contains(secret) && !stored.contains(secret))
    );
    space.gradhive("stop census").expect(0, "");
    job.wait().expect(3, "");
}
