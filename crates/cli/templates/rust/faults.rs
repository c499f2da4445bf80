use gradhive_harness::{Cluster, Result, Role};

#[test]
fn the_loss_of_a_server_and_a_worker_changes_nothing() -> Result<()> {
    let job = Cluster::builder()
        .worker_program(env!("CARGO_BIN_EXE_my-zoo"))
        .args(["job.toml", "--num-epochs=20"])
        .workers(2)
        .servers(2);
    let calm = job.start()?.wait()?;
    assert_eq!(calm.exit_code, Some(0), "{}", calm.cause);

    let cluster = job.start()?;
    cluster.wait_for_version(20)?;
    cluster.restart(Role::Server(1))?;
    cluster.restart(Role::Worker(0))?;
    let rough = cluster.wait()?;
    assert!(!rough.recoveries.is_empty());
    assert!(rough.export == calm.export);
    Ok(())
}
