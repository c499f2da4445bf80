//! `deploy/serve.yaml`.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gradhive_tests::in_repo;
use serde_json::{Value, json};

use crate::space::{Space, is_disposable, variable};

#[test]
fn a_rolling_update_drops_no_request() {
    // Only there can this process reach a Service's address.
    if !is_disposable() {
        return;
    }
    let space = Space::new();
    space.train("--max-steps 20 --num-workers 1 --num-ps-pods 1").expect(0, "");
    space.gradhive("certs certs --names scores").expect(0, "");
    space.kubectl("create secret generic scores --from-file certs --from-literal token=hunter2");
    let manifest = std::fs::read_to_string(in_repo("deploy/serve.yaml")).unwrap();
    let manifest = manifest.replace("gradhive-worker:dev", &variable("WORKER_IMAGE").unwrap());
    space.kubectl_with(&["apply", "-f", "-"], manifest.as_bytes());
    let await_rollout = || space.kubectl("rollout status deployment/scores --timeout 900s");
    await_rollout();

    let service = space.get("service/scores").unwrap();
    let address = format!("scores:8080:{}", service["spec"]["clusterIP"].as_str().unwrap());
    let record = json!({
        "age": 39, "education_num": 13, "capital_gain": 0, "capital_loss": 0, "hours_per_week": 40,
        "workclass": "Private", "education": "Bachelors", "marital_status": "Divorced", "sex": "Male",
        "occupation": "Sales", "relationship": "Unmarried", "race": "White", "native_country": null,
    });
    // The replies to so many requests, which go over one connection for as long as that lasts.
    let ask = |requests: usize, protocol: &str| {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--fail-early", "--rate", "50/s", "--resolve", &address, protocol]);
        curl.args(["--cacert", "certs/ca.crt", "--oauth2-bearer", "hunter2"]);
        curl.args(["-d", &json!({"instances": [record]}).to_string()]);
        curl.arg(format!("https://scores:8080/v1/models/model:predict?[1-{requests}]"));
        let output = curl.current_dir(space.sandbox.path("")).output().unwrap();
        let lines = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        Vec::from_iter(lines.lines().map(str::to_owned))
    };
    let has_score = |reply: &String| {
        serde_json::from_str::<Value>(reply)
            .is_ok_and(|own| own["predictions"][0]["probability"].is_f64())
    };
    let expected = gradhive_tests::wait_until("the Service answers", || {
        ask(1, "--http1.1").pop().filter(has_score)
    });

    let (selector, is_done) = ("app.kubernetes.io/name=scores", AtomicBool::new(false));
    let earlier = space.names("pods", selector);
    std::thread::scope(|scope| {
        // One client has new connections, and the others keep theirs past a pod's delay before it stops.
        for (requests, protocol) in [(5, "--http1.1"), (500, "--http1.1"), (500, "--http2")] {
            let (ask, expected, is_done) = (&ask, &expected, &is_done);
            scope.spawn(move || {
                while !is_done.load(Relaxed) {
                    let replies = ask(requests, protocol);
                    assert_eq!(replies.iter().find(|reply| *reply != expected), None, "{protocol}");
                    assert_eq!(replies.len(), requests);
                }
            });
        }
        let updating = scope.spawn(|| {
            space.kubectl("rollout restart deployment/scores");
            await_rollout();
            let are_new = || space.names("pods", selector).iter().all(|pod| !earlier.contains(pod));
            gradhive_tests::wait_until("the earlier pods are gone", || are_new().then_some(()));
        });
        let outcome = updating.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
    assert_eq!((earlier.len(), space.names("pods", selector).len()), (2, 2));
}
