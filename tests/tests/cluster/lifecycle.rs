//! A job from its submission to its removal.

use gradhive_tests::{page_state, signal, test_tool, wait_until};
use rustix::process::Signal;
use serde_json::json;

use crate::ENDLESS;
use crate::space::Space;

#[test]
fn census_exports_a_local_runs_bytes_and_deleting_the_job_removes_the_rest() {
    let space = Space::new();
    let confined = json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
    let image = space.get("pod/shelf").unwrap()["spec"]["containers"][0]["image"].clone();
    let command = ["sh", "-c", "trap exit TERM; sleep infinity & wait"];
    let sidecar =
        json!({"name": "side", "image": image, "command": command, "securityContext": confined});
    space.sandbox.write("pod.json", json!({"spec": {"containers": [sidecar]}}).to_string());
    let ended = space
        .train("--min-workers 2 --master-pod-template pod.json")
        .expect(0, "epoch 5, step 640");
    assert!(
        ended.stdout.contains("auc") && ended.stdout.contains("/shared/job/model"),
        "{ended:?}"
    );
    space.assert_no_servers_or_workers();
    space.assert_export_is_a_local_runs("");

    let status = space.sandbox.status("census");
    assert_eq!(
        json!([status["status"], status["records_trained"], status["records_total"]]),
        json!(["succeeded", 162_805, 162_805])
    );
    assert!(space.gradhive("logs census").expect(0, "").stdout.contains("the job has ended"));
    space.gradhive("scale census --num-workers 3").expect(2, "isn't running");
    // It is safe to retry, and another job can't take the folder.
    assert_eq!(space.train("").expect(0, "").stdout, ended.stdout);
    space.train("--seed 1").expect(2, "seed was 0 and is now 1");

    space.kubectl("delete job census-master");
    space.await_nothing_left();
    space.gradhive("status census").expect(2, "such a job");
    space.shell("shelf", "test -e job/model/model.json -a -s job/logs/ps-1.log", b"");
}

#[test]
fn a_job_with_an_ended_ones_name_gets_its_own_settings_and_credentials() {
    let space = Space::new();
    space.train("--max-steps 1 --job-dir /shared/first").expect(0, "");
    // A node caches what any of its pods has mounted, as a master's pod that has just ended once did.
    let volumes = json!([
        {"name": "config", "configMap": {"name": "census-master"}},
        {"name": "secret", "secret": {"secretName": "census-credentials"}},
    ]);
    let mounts =
        ["config", "secret"].map(|name| json!({"name": name, "mountPath": format!("/{name}")}));
    space.start_pod("lingering", json!({"volumes": volumes, "mounts": mounts}));
    space.train("").expect(0, "epoch 5, step 640");
    space.assert_export_is_a_local_runs("");
}

#[test]
fn the_manifests_run_the_job_and_users_text_stays_text() {
    let space = Space::new();
    let folder = "/shared/$(GRADHIVE_POD_IP)$$:#{a}\"'";
    space
        .train(&format!("--yaml job.yaml --job-name no --job-dir {folder} --allow-plaintext"))
        .expect(0, "");
    space.kubectl("apply -f job.yaml");
    wait_until("it ends", || {
        space.get("job/no-master").filter(|job| {
            job["status"]["completionTime"].is_string() || job["status"]["failed"].is_u64()
        })
    });
    assert_eq!(space.sandbox.status("no")["status"], "succeeded");
    space.assert_no_servers_or_workers();
    space.kubectl_with(&["exec", "shelf", "--", "mv", folder, "/shared/job"], b"");
    space.assert_export_is_a_local_runs("");
    space.kubectl("delete -f job.yaml");
    space.await_nothing_left();
}

#[test]
fn a_running_job_is_followed_again_and_a_signal_stops_it_with_a_checkpoint() {
    let space = Space::new();
    assert_eq!(space.train(&format!("{ENDLESS} --detach")).expect(0, "").stdout, "census\n");
    space.train(&format!("{ENDLESS} --seed 1")).expect(2, "another job called census is running");
    let (attached, logs) =
        (space.spawn(ENDLESS), space.sandbox.spawn("gradhive logs census --follow --role master"));
    attached.await_output("following it");
    space.await_team(2, 2);
    let workers = space
        .gradhive(&format!("logs census -n {} --role worker --id 1", space.name))
        .expect(0, "")
        .stdout;
    assert!(
        workers.contains("joined the job")
            && workers.lines().all(|line| line.starts_with("worker-1 ")),
        "{workers}"
    );

    signal(attached.pid(), Signal::TERM);
    attached.wait().expect(143, "saved a checkpoint");
    space.assert_no_servers_or_workers();
    let (status, followed) = (space.sandbox.status("census"), logs.wait().expect(0, "").stdout);
    assert!(
        status["status"] == "stopped" && status["checkpoint_version"] == status["model_version"],
        "{status}"
    );
    assert_eq!(
        [followed.matches("listening on").count(), followed.matches("the job has ended").count()],
        [1, 1],
        "{followed}"
    );

    let resumed = space.spawn(&format!("{ENDLESS} --metrics-port 9400 --log-format json"));
    resumed.await_output(r#""message":"resuming from the checkpoint"#);
    assert_is_watched(&space);
    space.kubectl("delete job census-master");
    resumed.wait().expect(3, "the Job was deleted");
    space.await_nothing_left();
}

/// Another pod can scrape every role, and the page is served outside the cluster.
fn assert_is_watched(space: &Space) {
    space.await_team(2, 2);
    let get = |target: &str, path: &str| {
        let place = target.replace(':', "/");
        let ask = format!(
            "exec 3<>/dev/tcp/{place}; printf \"GET {path} HTTP/1.0\\r\\nHost: {target}\\r\\n\\r\\n\" >&3; cat <&3"
        );
        let answer =
            String::from_utf8(space.shell("shelf", &format!("bash -c '{ask}'"), b"")).unwrap();
        answer.split_once("\r\n\r\n").unwrap().1.to_owned()
    };
    let master = space.sandbox.status("census")["processes"][0]["addr"]
        .as_str()
        .unwrap()
        .replace(":7000", ":9400");
    let targets: Vec<serde_json::Value> = serde_json::from_str(&get(&master, "/targets")).unwrap();
    assert_eq!(targets.len(), 5);
    for target in targets {
        let (role, id) = (&target["labels"]["role"], &target["labels"]["id"]);
        let scraped = get(target["targets"][0].as_str().unwrap(), "/metrics");
        assert!(
            scraped.contains(&format!("gradhive_process_info{{id={id},role={role},")),
            "{scraped}"
        );
    }
    let annotations = space.get("pod/census-worker-1").unwrap()["metadata"]["annotations"].take();
    assert_eq!(annotations["prometheus.io/port"], "9400");

    let dashboard = space.sandbox.spawn("gradhive dashboard census");
    let url = dashboard.url("");
    wait_until("the page has the master's measurements", || {
        let details = page_state(&url)["details"].take();
        let has_memory = details["checkup"]["processes"][4]["memory_bytes"].as_u64()? > 1 << 20;
        (has_memory && details["history"]["training"]["seen"].as_u64()? > 0).then_some(())
    });
    signal(dashboard.pid(), Signal::TERM);
}

#[test]
fn a_job_in_s3_takes_its_keys_from_a_template_and_outlives_its_master() {
    let Some(weed) = test_tool("weed") else { return };
    let space = Space::new();
    space.upload(&weed);
    let keys = json!({"identities": [{"name": "test", "credentials": [{"accessKey": "key", "secretKey": "secret"}], "actions": ["Admin"]}]});
    let ip = space.get("pod/shelf").unwrap()["status"]["podIP"].as_str().unwrap().to_owned();
    let server = format!(
        "./weed server -dir=/tmp -ip={ip} -master.telemetry=false -master.peers=none -s3 -s3.config=keys.json \
         -s3.port.iceberg=0 -volume.max=50 -volume.minFreeSpace=0 -master.volumeSizeLimitMB=256"
    );
    let bucket = format!(
        "echo s3.bucket.create -name bucket | ./weed shell -master {ip}:9333 2>&1 | grep -q created"
    );
    space.shell(
        "shelf",
        &format!("cat > keys.json; {server} > /tmp/log 2>&1 & until {bucket}; do sleep 1; done"),
        keys.to_string().as_bytes(),
    );
    let variables = json!({"AWS_ENDPOINT_URL": format!("http://{ip}:8333"), "AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_EC2_METADATA_DISABLED": "true"});
    space.create(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": variables}));
    space
        .sandbox
        .write("pod.yaml", "spec:\n  containers:\n  - envFrom:\n    - secretRef: {name: s3}\n");

    let templates =
        ["master", "ps", "worker"].map(|role| format!("--{role}-pod-template pod.yaml")).join(" ");
    let job = space.spawn(&format!("{ENDLESS} --job-dir s3://bucket/job {templates}"));
    space.await_team(2, 2);
    space.kubectl("delete pod -l gradhive/role=master --force --grace-period 0");
    job.await_output("with the same servers");
    space.gradhive("stop census").expect(0, "");
    job.wait().expect(3, "saved a checkpoint");
    space.assert_no_servers_or_workers();
}
