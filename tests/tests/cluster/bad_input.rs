//! Each mistake ends the command with its cause, and leaves no server or worker.

use gradhive_tests::wait_until;
use serde_json::json;

use crate::space::Space;

/// Nothing listens there, so no registry is asked.
const NO_IMAGE: &str = "localhost:1/none:0";
/// Only for jobs that can't start, so that no slow start is cut short.
const BRIEFLY: &str = "--connect-timeout 10s";

/// The master ended the job.
fn assert_fails(space: &Space, flags: &str, code: i32, cause: &str) {
    let ended = space.train(flags).expect(code, "");
    assert!(ended.stderr.lines().last().unwrap().contains(cause), "{}", ended.stderr);
    space.assert_no_servers_or_workers();
    assert_eq!(space.sandbox.status("census")["status"], "failed");
    space.shell("shelf", "grep -q failed job/summary.json", b"");
}

/// No master ever ran.
fn assert_refused(space: &Space, flags: &str, code: i32, cause: &str) {
    space.train(flags).expect(code, cause);
    space.await_nothing_left();
}

#[test]
fn an_image_that_cannot_be_pulled_or_lacks_the_program() {
    let space = Space::new();
    assert_refused(
        &space,
        &format!("--image-name {NO_IMAGE} {BRIEFLY}"),
        2,
        "the master can't pull the image localhost:1/none:0",
    );
    assert_fails(
        &space,
        &format!("--worker-image-name {NO_IMAGE}"),
        2,
        "can't pull the image localhost:1/none:0",
    );
    assert_fails(&space, "--model-zoo /nowhere", 1, "check --worker-image-name and --model-zoo");
}

#[test]
fn a_pod_that_cannot_be_scheduled() {
    let space = Space::new();
    assert_refused(
        &space,
        &format!("--master-resource-request cpu=9999 {BRIEFLY}"),
        1,
        "the master can't be scheduled",
    );
    assert_fails(
        &space,
        &format!("--ps-resource-request cpu=9999 {BRIEFLY}"),
        1,
        "Insufficient cpu",
    );
    assert_fails(
        &space,
        &format!("--worker-resource-request gpu=9999 {BRIEFLY}"),
        1,
        "Insufficient nvidia.com/gpu",
    );
}

#[test]
fn missing_rights() {
    let space = Space::new();
    space.train(&format!("{BRIEFLY} --yaml job.yaml")).expect(0, "");
    let yaml = std::fs::read_to_string(space.sandbox.path("job.yaml")).unwrap();
    space.sandbox.write("job.yaml", yaml.replacen("- create", "- get", 1));
    space.kubectl("apply -f job.yaml");
    let status = space.until("it fails", |status| status["status"] == "failed");
    assert!(
        status["cause"].as_str().unwrap().contains(r#"cannot create resource "pods""#),
        "{status}"
    );
    space.kubectl("delete -f job.yaml");

    space.kubectl_with(
        &[
            "patch",
            "role",
            "gradhive-user",
            "--type=json",
            "-p",
            r#"[{"op": "remove", "path": "/rules/1"}]"#,
        ],
        b"",
    );
    assert_refused(&space, "", 2, "ask for the rights in deploy/user-role.yaml");
    space.train("--namespace default").expect(2, r#"cannot get resource "jobs""#);
}

#[test]
fn an_exhausted_quota() {
    let space = Space::new();
    // The shelf is one. So there is room for no pod, and then for the master alone.
    for pods in [1, 2] {
        space.kubectl(&format!("create quota few --hard pods={pods}"));
        wait_until("the quota holds", || {
            space.get("quota/few").filter(|quota| quota["status"]["used"]["pods"] == "1")
        });
        match pods {
            1 => assert_refused(&space, "", 2, "exceeded quota: few"),
            _ => assert_fails(&space, BRIEFLY, 1, "exceeded quota: few"),
        }
        space.kubectl("delete quota few");
    }
}

#[test]
fn a_name_or_a_template_that_the_cluster_refuses() {
    let space = Space::new();
    space.sandbox.write("root.yaml", "spec: {securityContext: {runAsNonRoot: false}}");
    assert_refused(&space, "--ps-pod-template root.yaml", 2, "the pod of ps 0: Kubernetes refuses");
    assert_refused(&space, "--worker-pod-priority none", 2, "no PriorityClass with name none");
    space.kubectl("create configmap census-master");
    assert_refused(&space, "", 2, "the ConfigMap census-master is not gradhive's");
    assert!(space.get("configmap/census-master").is_some());
}

#[test]
fn a_job_folder_that_the_pods_cannot_share() {
    let space = Space::new();
    // As each node's own disk would be: the servers have another folder at that path.
    let mount =
        json!({"name": "gradhive-volume-0", "mountPath": "/shared/job", "subPath": "elsewhere"});
    space.sandbox.write(
        "pod.json",
        json!({"spec": {"containers": [{"volumeMounts": [mount]}]}}).to_string(),
    );
    assert_fails(
        &space,
        "--ps-pod-template pod.json",
        1,
        "this pod's /shared/job is not the master's",
    );

    let volume = json!({"volumes": [{"name": "keys", "secret": {"secretName": "absent"}}], "containers": [{"volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}]});
    space.sandbox.write("pod.json", json!({"spec": volume}).to_string());
    assert_fails(&space, "--ps-pod-template pod.json --connect-timeout 30s", 1, "FailedMount");
    space.shell("shelf", "mkdir -m 555 locked", b"");
    space.train("--job-dir /shared/locked/job").expect(2, "Permission denied");
}

#[test]
fn a_worker_that_keeps_running_out_of_memory() {
    let flags = "--num-workers 1 --max-relaunches 2 --worker-resource-limit memory=40Mi";
    assert_fails(
        &Space::new(),
        flags,
        1,
        "worker 0 ran out of memory (OOMKilled) at its limit of 40Mi",
    );
}
