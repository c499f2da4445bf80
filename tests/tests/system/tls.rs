//! Mutual TLS outside Kubernetes.

use gradhive_tests::{CLICKS, with_clicks};

const JOB: &str = "--model-def wide_deep --num-workers 2 --num-ps-pods 2";

#[test]
fn a_job_with_tls_exports_the_same_bytes_and_may_listen_anywhere() {
    let sandbox = with_clicks(2000);
    let line = format!("gradhive train --job-dir job {CLICKS} {JOB} --host 0.0.0.0");
    sandbox.run(&line).expect(2, "give --tls-dir, or add --allow-plaintext");
    sandbox
        .run(&format!("{line} --tls-dir certs"))
        .expect(2, "`gradhive certs DIR` makes the files");
    sandbox.run("gradhive certs certs").expect(0, "");
    sandbox.run("gradhive certs certs").expect(2, "already has a ca.crt");
    sandbox.run(&format!("{line} --tls-dir certs")).expect(0, "");
    sandbox.train("plain", &format!("{CLICKS} {JOB}"));
    assert!(sandbox.export_files("job") == sandbox.export_files("plain"));

    sandbox.run("gradhive certs other").expect(0, "");
    std::fs::copy(sandbox.path("other/tls.key"), sandbox.path("certs/tls.key")).unwrap();
    sandbox.run(&format!("{line} --tls-dir certs")).expect(2, "the key must be the certificate's");
}

#[test]
fn a_server_hears_only_callers_with_the_jobs_certificate() {
    let sandbox = with_clicks(2000);
    for folder in ["own", "other"] {
        sandbox.run(&format!("gradhive certs {folder}")).expect(0, "");
    }
    let token = "GRADHIVE_TOKEN=secret";
    let job = sandbox.spawn(&format!(
        "{token} gradhive train --job-dir job {CLICKS} {JOB} --tls-dir own --num-epochs 4000000000"
    ));
    sandbox.await_training("job");
    let addr = sandbox.live_status("job")["processes"][1]["addr"].as_str().unwrap().to_owned();
    for (folders, gets_in) in [
        ("", false),
        ("own", false),
        ("own other", false),
        ("other other", false),
        ("own own", true),
    ] {
        let said = sandbox
            .spawn(&format!("{token} test-probe {addr} {folders}"))
            .wait()
            .expect(0, "")
            .stdout;
        assert_eq!(said.trim(), format!("read: {gets_in}, write heard: {gets_in}"), "{folders}");
    }
    let worker = format!("{token} gradhive-worker --worker-id 9 --connect-timeout 1s");
    for flags in ["", "--tls-dir other"] {
        sandbox
            .spawn(&format!("{worker} --job-dir job {flags}"))
            .wait()
            .expect(2, "this job uses TLS");
    }
    let master = sandbox.live_status("job")["processes"][0]["addr"].as_str().unwrap().to_owned();
    sandbox
        .spawn(&format!("{worker} --master-addr {master} --tls-dir other"))
        .wait()
        .expect(1, "has other certificates");
    sandbox.spawn("gradhive stop job").wait().expect(0, "");
    job.wait().expect(3, "");
}
