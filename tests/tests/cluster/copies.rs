//! `gradhive run --launcher kubernetes`.

use gradhive_tests::{Process, wait_until};

use crate::space::{Space, variable};

fn run(space: &Space, flags: &str, command: &str) -> Process {
    let image = variable("IMAGE").unwrap();
    space.sandbox.spawn(&format!("gradhive run --launcher kubernetes --image-name {image} --volume claim_name=shared,mount_path=/shared {flags} -- {command}"))
}

#[test]
fn a_pod_has_a_users_name_and_room_in_shared_memory() {
    let space = Space::new();
    space.shell(
        "shelf",
        "cat > script",
        br#"head -c 100M /dev/zero > /dev/shm/batch && echo "I am $USER""#,
    );
    let ended = run(&space, "--num-workers 1", "sh /shared/script").wait().expect(0, "succeeded");
    assert!(ended.stdout.contains("I am gradhive"), "{}", ended.stdout);
}

#[test]
fn pods_meet_run_the_command_as_given_and_name_one_that_is_lost() {
    let space = Space::new();
    let script = r#"[ "$RANK" ] || exec sleep infinity; echo "$RANK/$WORLD_SIZE $LOCAL_RANK $1 $MASTER_ADDR"; [ "$1" != idle ] || sleep infinity"#;
    space.shell("shelf", "cat > script", script.as_bytes());
    let flags = "--num-workers 4 --procs-per-host 2 --roles ps=1 --job-dir /shared/job";
    let ended = run(&space, flags, "sh /shared/script $(GRADHIVE_TOKEN)")
        .wait()
        .expect(0, "Every worker succeeded");
    let mut lines = Vec::from_iter(ended.stdout.lines());
    lines.sort();
    space.fetch();
    let summary: serde_json::Value =
        std::fs::read_to_string(space.sandbox.path("job/summary.json")).unwrap().parse().unwrap();
    let host =
        |rank: usize| summary["ranks"][rank]["addr"].as_str().unwrap().rsplit_once(':').unwrap().0;
    assert!(host(0) == host(1) && host(1) != host(2));
    assert_eq!(
        lines,
        Vec::from_iter((0..4).map(|rank| format!(
            "[worker {rank}] {rank}/4 {} $(GRADHIVE_TOKEN) {}",
            rank % 2,
            host(0)
        )))
    );
    space.await_nothing_left();

    let idle = run(&space, "--num-workers 2 --job-name idle", "sh /shared/script idle");
    idle.await_output("[worker 1]");
    run(&space, "--num-workers 2 --job-name idle", "true")
        .wait()
        .expect(2, "has a Job called idle-copies");
    let pod = wait_until("it is listed", || {
        space.names("pods", "batch.kubernetes.io/job-completion-index=1").pop()
    });
    space.kubectl(&format!("delete {pod} --wait=false"));
    idle.wait().expect(1, "worker 1: stopped by SIGTERM");
    space.await_nothing_left();
}
