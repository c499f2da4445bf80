//! Jobs whose pods are on two nodes, some of them in Python.
//!
//! Only these tests' pods tolerate the node `spare`, so they may drain it.

use std::sync::{Mutex, MutexGuard};

use gradhive_tests::in_repo;
use serde_json::{Value, json};

use crate::space::{Space, variable};

/// A place to run in, and sole use of the spare node. `None` on a cluster that has none.
fn with_spare_node() -> Option<(Space, MutexGuard<'static, ()>)> {
    static TURN: Mutex<()> = Mutex::new(());
    if variable("PYTHON_IMAGE").is_none() {
        eprintln!("SKIPPED: this cluster has no spare node");
        return None;
    }
    let turn = TURN.lock().unwrap_or_else(|failed| failed.into_inner());
    let space = Space::new();
    space.kubectl("uncordon spare");
    Some((space, turn))
}

/// Writes the template `name`, for pods that may run on the spare node and have this `affinity`.
fn write_template(space: &Space, name: &str, affinity: Value) {
    let spec =
        json!({"tolerations": [{"key": "spare", "operator": "Exists"}], "affinity": affinity});
    space.sandbox.write(name, json!({"spec": spec}).to_string());
}

fn prefers_spare() -> Value {
    let there =
        json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["spare"]}]});
    json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": there}]}})
}

/// The pods of `role` that are on the spare node.
fn on_spare(space: &Space, role: &str) -> usize {
    space.names("pods --field-selector spec.nodeName=spare", &format!("gradhive/role={role}")).len()
}

/// The flags for the image that has Python. Its libraries are gigabytes, so they come from volumes.
fn with_python(space: &Space) -> String {
    let mut volumes = vec!["claim_name=shared,mount_path=/shared".to_owned()];
    for (number, path) in variable("PYTHON_PACKAGES").unwrap().split(':').enumerate() {
        let name = format!("packages-{number}");
        space.add_volume(&name, Some(path.as_ref()));
        volumes.push(format!("claim_name={name},mount_path=/{name},read_only=true"));
    }
    format!("--image-name {} --volume {}", variable("PYTHON_IMAGE").unwrap(), volumes.join(";"))
}

#[test]
fn a_drain_with_no_force_loses_no_step() {
    const EPOCHS: &str = "--num-epochs 20";
    let Some((space, _turn)) = with_spare_node() else { return };
    write_template(&space, "spare.yaml", prefers_spare());
    let templates = "--ps-pod-template spare.yaml --worker-pod-template spare.yaml";
    // Slowly, so that it outlasts the drain. It is finished at full speed.
    let job = space.spawn(&format!("{EPOCHS} {templates} --worker-resource-limit cpu=100m"));
    space.await_team(2, 2);
    assert_eq!(["master", "ps", "worker"].map(|role| on_spare(&space, role)), [0, 2, 2]);

    space.kubectl("drain spare");
    space.await_team(2, 2);
    assert_eq!(["ps", "worker"].map(|role| on_spare(&space, role)), [0, 0]);
    space.gradhive("stop census").expect(0, "");
    job.wait().expect(3, "stopped by");

    space.train(EPOCHS).expect(0, "resuming from the checkpoint");
    space.assert_export_is_a_local_runs(EPOCHS);
    let losses = space.sandbox.summary("job").recoveries;
    assert!(losses.len() >= 2 && losses.iter().all(|loss| loss.steps_redone == 0), "{losses:?}");
}

#[test]
fn the_copies_of_a_shard_are_on_two_nodes_and_a_drain_reloads_nothing() {
    let Some((space, _turn)) = with_spare_node() else { return };
    let spec = json!({"tolerations": [{"key": "spare", "operator": "Exists"}]});
    space.sandbox.write("any.yaml", json!({"spec": spec}).to_string());
    let job =
        space.spawn(&format!("{} --ps-replicas 2 --ps-pod-template any.yaml", crate::ENDLESS));
    job.await_output("each shard now has 2 copies");
    space.await_team(2, 2);
    assert_eq!(on_spare(&space, "ps"), 1);

    space.kubectl("drain spare");
    job.await_output("holds nothing that the others lack");
    space.await_team(2, 2);
    space.gradhive("stop census").expect(0, "");
    let said = job.wait().expect(3, "with the other copies").stderr;
    assert!(!said.contains("loaded the checkpoint"), "{said}");
}

#[test]
fn a_python_plugin_trains_on_another_node_than_its_servers() {
    let Some((space, _turn)) = with_spare_node() else { return };
    write_template(&space, "spare.yaml", prefers_spare());
    space.shell(
        "shelf",
        "mkdir zoo && cat > zoo/deepfm.py",
        &std::fs::read(in_repo("benches/zoo/deepfm.py")).unwrap(),
    );
    let (python, image) = (with_python(&space), variable("PYTHON_IMAGE").unwrap());
    let model = "--model-zoo /shared/zoo --model-def deepfm.DeepFm";
    let job = space.spawn(&format!(
        "{python} --worker-image-name {image} --worker-pod-template spare.yaml {model}"
    ));
    space.await_team(2, 2);
    assert_eq!(["ps", "worker"].map(|role| on_spare(&space, role)), [0, 2]);
    job.wait().expect(0, "");
    space.fetch();
    let auc = space.sandbox.summary("job").metrics["auc"];
    assert!(auc > 0.9, "{auc}");
}

#[test]
fn a_ddp_script_trains_with_a_rank_on_each_node() {
    let Some((space, _turn)) = with_spare_node() else { return };
    let others = json!({"matchExpressions": [{"key": "batch.kubernetes.io/job-name", "operator": "Exists"}]});
    let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": others});
    write_template(
        &space,
        "apart.yaml",
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}),
    );
    space.upload(&in_repo("examples/run/ddp.py"));
    let flags = format!("{} --num-workers 2 --worker-pod-template apart.yaml", with_python(&space));
    let ended = space
        .gradhive(&format!("run --launcher kubernetes {flags} -- python3 /shared/ddp.py"))
        .expect(0, "Every worker succeeded");
    let bias = |line: &str| line.split_once("bias ")?.1.parse::<f64>().ok();
    let biases = Vec::from_iter(ended.stdout.lines().filter_map(bias));
    // Alone, they would end at 0 and at 1.
    assert!(
        biases.len() == 2 && biases[0] == biases[1] && (biases[0] - 0.5).abs() < 0.2,
        "{biases:?}"
    );
}
