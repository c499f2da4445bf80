//! Pods that come and go.

use std::process::Command;

use gradhive_tests::wait_until;
use serde_json::json;

use crate::ENDLESS;
use crate::space::{Space, is_disposable};

#[test]
fn the_export_is_the_same_after_every_kind_of_loss() {
    const EPOCHS: &str = "--num-epochs 60";
    let space = Space::new();
    // Slowly, so that it outlasts the faults. It is finished at full speed.
    let job = space.spawn(&format!("{EPOCHS} --worker-resource-limit cpu=100m"));
    space.await_team(2, 2);

    space.replace("census-worker-0", || {
        drop(space.kubectl("delete pod census-worker-0 --wait=false"))
    });
    space.await_team(2, 2);
    space.replace("census-ps-0", || {
        drop(space.kubectl("delete pod census-ps-0 --force --grace-period 0"))
    });
    space.await_team(2, 2);

    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "census-ps-1"}})
            .to_string();
    let url = format!("/api/v1/namespaces/{}/pods/census-ps-1/eviction", space.name);
    space.replace("census-ps-1", || {
        drop(space.kubectl_with(&["create", "--raw", &url, "-f", "-"], eviction.as_bytes()))
    });
    job.await_output("ps 1 was asked to end, and has handed over its share");
    space.await_team(2, 2);

    space.kubectl("delete pod -l gradhive/role=master");
    job.await_output("with the same servers");
    space.await_team(2, 2);

    // A pod that can't share a node with worker 1, and must have that worker's.
    space.create(json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": space.name}, "value": 1000}));
    let node = space.get("pod/census-worker-1").unwrap()["spec"]["nodeName"].clone();
    let rival = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"gradhive/role": "worker", "gradhive/index": "1"}}});
    let there = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    space.replace("census-worker-1", || {
        space.start_pod("urgent", json!({"priorityClassName": space.name, "affinity": {"podAntiAffinity": {required: [rival]}, "nodeAffinity": {required: there}}}));
        if is_disposable() {
            job.await_output("worker 1 can't be scheduled");
            space.await_team(2, 1);
        }
        // The scheduler would take five minutes to see that the waiting pod now fits.
        space.kubectl("delete pod urgent");
        space.kubectl("delete pod -l gradhive/role=worker --field-selector spec.nodeName=");
    });
    space.await_team(2, 2);

    for (servers, workers) in [(3, 3), (1, 1)] {
        space
            .gradhive(&format!("scale census --num-ps-pods {servers} --num-workers {workers}"))
            .expect(0, "");
        job.await_output(&format!(" on {servers} server"));
        space.await_team(servers, workers);
    }
    space.gradhive("stop census").expect(0, "");
    job.wait().expect(3, "stopped by");
    space.assert_no_servers_or_workers();

    space.train(EPOCHS).expect(0, "resuming from the checkpoint");
    space.assert_export_is_a_local_runs(EPOCHS);
    let lost = Vec::from_iter(
        space
            .sandbox
            .summary("job")
            .recoveries
            .into_iter()
            .map(|loss| format!("{} {}", loss.role, loss.id)),
    );
    assert_eq!(lost, ["worker 0", "ps 0", "ps 1", "master 0", "worker 1"]);
}

#[test]
fn with_two_copies_a_server_that_is_deleted_by_force_costs_no_step() {
    const JOB: &str = "--num-epochs 40 --ps-replicas 2";
    let space = Space::new();
    let job = space.spawn(&format!("{JOB} --worker-resource-limit cpu=100m"));
    let await_copies = |servers: usize| {
        space.await_team(servers, 2);
        wait_until("one server may go, and no more", || {
            space.get("pdb/census-master").filter(|budget| {
                budget["spec"]["minAvailable"] == servers - 1
                    && budget["status"]["disruptionsAllowed"] == 1
            })
        });
    };
    for pod in ["census-ps-0", "census-ps-1"] {
        await_copies(2);
        space.replace(pod, || {
            drop(space.kubectl(&format!("delete pod {pod} --force --grace-period 0")))
        });
    }
    await_copies(2);
    space.gradhive("scale census --num-ps-pods 3").expect(0, "");
    await_copies(3);
    space.gradhive("stop census").expect(0, "");
    let said = job.wait().expect(3, "with the other copies").stderr;
    assert!(!said.contains("loaded the checkpoint"), "{said}");
    space.fetch();
    let recoveries = space.sandbox.summary("job").recoveries;
    assert_eq!(Vec::from_iter(recoveries.iter().map(|own| own.steps_redone)), [0, 0]);

    space.train(JOB).expect(0, "resuming from the checkpoint");
    space.assert_export_is_a_local_runs("--num-epochs 40");
}

#[test]
fn a_job_runs_on_the_workers_that_fit_and_servers_come_first() {
    let space = Space::new();
    let allow = |pods: u32| {
        let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}, "spec": {"hard": {"pods": pods}}});
        space.kubectl_with(&["apply", "-f", "-"], quota.to_string().as_bytes());
        wait_until("the quota holds", || {
            space
                .get("quota/few")
                .filter(|quota| quota["status"]["hard"]["pods"] == pods.to_string().as_str())
        });
    };
    // The shelf, the master, two servers and two workers.
    allow(6);
    let job = space.spawn(&format!("{ENDLESS} --num-workers 3"));
    job.await_output("exceeded quota");
    assert!(space.await_team(2, 2)["notes"].to_string().contains("exceeded quota"));

    allow(5);
    space.replace("census-ps-0", || drop(space.kubectl("delete pod census-ps-0 --wait=false")));
    job.await_output("makes room for a server");
    space.await_team(2, 1);
    allow(7);
    space.await_team(2, 3);
}

#[test]
fn a_master_that_is_cut_off_from_kubernetes_trains_on_and_then_catches_up() {
    if !is_disposable() {
        return eprintln!("SKIPPED a test: it changes the node's firewall");
    }
    let space = Space::new();
    let job = space.spawn(ENDLESS);
    let status = space.await_team(2, 2);
    let master = status["processes"][0]["addr"].as_str().unwrap().split(':').next().unwrap();
    let firewall = |action: &str| {
        let rule = format!("{action} OUTPUT -d {master} -p tcp --sport 6443 -j DROP");
        assert!(
            Command::new("iptables")
                .arg("--wait")
                .args(rule.split(' '))
                .status()
                .unwrap()
                .success()
        );
    };
    firewall("--insert");
    space.replace("census-worker-1", || {
        space.kubectl("delete pod census-worker-1");
        wait_until("the watch is lost", || {
            space.await_team(2, 1);
            space
                .gradhive("logs census --role master")
                .stdout
                .contains("lost the watch")
                .then_some(())
        });
        firewall("--delete");
    });
    assert_eq!(space.await_team(2, 2)["recoveries"], 1);
    space.gradhive("stop census").expect(0, "");
    job.wait().expect(3, "");
}

#[test]
fn a_pod_that_its_node_never_starts_is_replaced() {
    let space = Space::new();
    // No scheduler has this name, so the test puts each worker where it likes.
    space.sandbox.write("pod.yaml", "spec: {schedulerName: none}");
    let job = space.spawn("--num-workers 1 --worker-pod-template pod.yaml --silence-timeout 10s --connect-timeout 15m");
    let bind = |node: &str| {
        wait_until("the worker waits", || {
            space.get("pod/census-worker-0").filter(|pod| pod["spec"]["nodeName"].is_null())
        });
        space.create(json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "census-worker-0"}, "target": {"name": node}}));
    };
    bind("lost");
    bind(space.get("pod/shelf").unwrap()["spec"]["nodeName"].as_str().unwrap());
    job.wait().expect(0, "");
    assert!(
        space.gradhive("logs census").stdout.contains("worker 0 has had no word from its node")
    );
}

#[test]
fn an_allreduce_job_outlives_a_worker_with_the_bytes_of_a_local_one_with_servers() {
    let space = Space::new();
    // With no sparse feature, the model has no table.
    let dense = "--model-def dnn --sparse-features= --num-epochs 30";
    let own = format!("{dense} --distribution-strategy allreduce --num-ps-pods 0");
    let job = space.spawn(&format!("{own} --worker-resource-limit cpu=100m"));
    space.await_team(0, 2);
    space.replace("census-worker-0", || {
        drop(space.kubectl("delete pod census-worker-0 --force --grace-period 0"))
    });
    space.await_team(0, 2);
    space.gradhive("stop census").expect(0, "");
    let said = job.wait().expect(3, "saved a checkpoint").stderr;
    assert!(said.contains("with 1 worker") && !said.contains("loaded the checkpoint"), "{said}");

    space.train(&own).expect(0, "resuming from the checkpoint");
    space.assert_no_servers_or_workers();
    space.assert_export_is_a_local_runs(dense);
}
