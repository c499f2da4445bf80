//! What `--launcher kubernetes` checks before it needs a cluster.

use gradhive_tests::Sandbox;

const JOB: &str = "gradhive train --launcher kubernetes --model-def lr --training-data /v/a.csv";
const PLACE: &str = "--image-name image --volume claim_name=c,mount_path=/v --job-dir /v/job";

#[test]
fn a_mistake_in_the_flags_or_a_template_is_named() {
    let sandbox = Sandbox::default();
    sandbox.write("pod.yaml", "spec:\n  toleration: []\n");
    for (flags, expected) in [
        (format!("{PLACE} --job-name My_Job"), "`My_Job` can't name a Kubernetes job"),
        (format!("{PLACE} --namespace ../a"), "--namespace `../a`"),
        (
            format!("{PLACE} --ps-pod-template pod.yaml"),
            "pod.yaml: a Pod has no field `spec.toleration`",
        ),
        (format!("{PLACE} --worker-pod-template none.yaml"), "--worker-pod-template: can't read"),
        (
            format!("{PLACE} --worker-resource-limit memory=4GB"),
            "--worker-resource-limit: `memory=4GB`",
        ),
        (format!("{PLACE} --metrics-port 0"), "pods need a fixed --metrics-port"),
        (PLACE.replace("/v/job", "/w/job"), "so the pods can't share it"),
        (PLACE.replace("--job-dir /v/job", ""), "needs a --job-dir that all pods share"),
        (PLACE.replace("--image-name image", ""), "needs an --image-name"),
        (PLACE.to_owned(), "there is no kubeconfig to use"),
    ] {
        sandbox.run(&format!("{JOB} {flags}")).expect(2, expected);
    }
}

#[test]
fn manifests_hold_no_secret_and_never_replace_the_job_file() {
    let sandbox = Sandbox::default();
    sandbox.write("daily.toml", "num_workers = 3");
    let secrets = "GRADHIVE_TOKEN=hunter2 AWS_SECRET_ACCESS_KEY=hunter2";
    let yaml =
        sandbox.run(&format!("{secrets} {JOB} {PLACE} --yaml daily.toml")).expect(0, "").stdout;
    assert!(
        yaml.contains("name: daily-master")
            && !yaml.contains("hunter2")
            && !yaml.contains("kind: Secret"),
        "{yaml}"
    );
    assert_eq!(std::fs::read(sandbox.path("daily.toml")).unwrap(), b"num_workers = 3");
}
