//! `gradhive predict` and `gradhive evaluate --follow`.

use gradhive_tests::{CLICKS, Sandbox, clicks, signal, with_clicks};
use rustix::process::Signal;

fn lines(sandbox: &Sandbox, file: &str) -> Vec<String> {
    std::fs::read_to_string(sandbox.path(file)).unwrap().lines().map(str::to_owned).collect()
}

fn trained() -> Sandbox {
    let sandbox = with_clicks(3000);
    sandbox.train("job", &format!("{CLICKS} --model-def deepfm --weight w"));
    sandbox
}

#[test]
fn predictions_keep_the_inputs_order_on_any_cluster_and_need_no_label() {
    let (sandbox, rows) = (trained(), clicks(20_000, 3));
    sandbox.write("labelled.csv", &rows);
    let unlabelled = rows.lines().map(|row| row.rsplitn(3, ',').last().unwrap().to_owned() + "\n");
    sandbox.write("unlabelled.csv", unlabelled.collect::<String>());
    sandbox
        .run("gradhive predict --model job --prediction-data unlabelled.csv --output one.csv")
        .expect(0, "");
    let flags = "--prediction-data labelled.csv --keep-columns row_id,w,label --num-workers 3 --num-ps-pods 2";
    sandbox
        .run(&format!("gradhive predict --model job/checkpoints {flags} --output many.csv"))
        .expect(0, "");

    let (one, many) = (lines(&sandbox, "one.csv"), lines(&sandbox, "many.csv"));
    assert_eq!(
        (&*one[0], &*many[0], many.len()),
        ("probability", "row_id,w,label,probability", 20_001)
    );
    let (mut loss, mut total) = (0.0, 0.0);
    for (number, (alone, row)) in one.iter().zip(&many).skip(1).enumerate() {
        let cells: Vec<f64> = row.split(',').map(|cell| cell.parse().unwrap()).collect();
        assert_eq!((cells[0], cells[3]), (number as f64, alone.parse().unwrap()));
        loss -= cells[1] * if cells[2] == 1.0 { cells[3] } else { 1.0 - cells[3] }.ln();
        total += cells[1];
    }
    assert!(
        (loss / total - sandbox.evaluate("--model job --validation-data labelled.csv")["logloss"])
            .abs()
            < 1e-9
    );
}

#[test]
fn a_failed_prediction_leaves_the_earlier_output_and_a_skipped_row_keeps_its_place() {
    let sandbox = trained();
    sandbox.write(
        "in.csv",
        "id,x1,x2,user,item\n\"a,\"\"b\",1,2,u1,i1\n007,oops,2,u1,i1\nc,1,2,u1,i1\n",
    );
    sandbox.write("out.csv", "earlier");
    let predict = |flags: &str| {
        sandbox.run(&format!("gradhive predict --model job --prediction-data in.csv {flags}"))
    };
    predict("--output out.csv").expect(2, "in.csv:3: `oops`");
    predict("--output out.csv --keep-columns idd").expect(2, "did you mean `id`?");
    predict("--output in.csv").expect(2, "is among the data");
    predict("--output out.xlsx").expect(2, "must end in .csv or .parquet");
    predict("--output nowhere/out.csv").expect(2, "check --output");
    assert_eq!(lines(&sandbox, "out.csv"), ["earlier"]);
    assert!(
        !std::fs::read_dir(sandbox.path("")).unwrap().any(|file| file
            .unwrap()
            .file_name()
            .to_string_lossy()
            .contains("partial"))
    );

    predict("--output out.csv --max-bad-records 1").expect(0, "skipped 1 bad record");
    let alone = lines(&sandbox, "out.csv");
    predict("--output out.csv --max-bad-records 1 --keep-columns id").expect(0, "");
    assert_eq!(alone[2], "\"\"");
    assert_eq!(
        lines(&sandbox, "out.csv")[1..],
        [format!("\"a,\"\"b\",{}", alone[1]), "007,".to_owned(), format!("c,{}", alone[3])]
    );

    predict("--output out.parquet --max-bad-records 1 --keep-columns id,x2").expect(0, "");
    let read: serde_json::Value =
        serde_json::from_str(&sandbox.run("gradhive inspect out.parquet --json --head 3").stdout)
            .unwrap();
    assert_eq!(read["head"][1], serde_json::json!(["007", 2, null]));
}

#[test]
fn a_follower_scores_each_checkpoint_once_as_the_job_did_and_ends_with_it() {
    let sandbox = with_clicks(4000);
    let follower = sandbox.spawn(
        "gradhive evaluate --follow job --json --num-workers 2 --throttle 0.1s --start-delay 0",
    );
    let flags = "--model-def lr --validation-data test.csv --minibatch-size 4 --num-epochs 4 --keep-checkpoint-max 0 --checkpoint-steps 1000";
    let job = sandbox.spawn(&format!("gradhive train --job-dir job {CLICKS} {flags}"));
    sandbox.await_training("job");
    sandbox
        .processes()
        .iter()
        .filter(|(_, line)| line.contains("gradhive-ps") && line.contains("/job "))
        .for_each(|&(pid, _)| signal(pid, Signal::KILL));
    job.wait().expect(0, "");
    let printed = follower.wait().expect(0, "").stdout;
    let pick = |line: serde_json::Value| (line["model_version"].clone(), line["metrics"].clone());
    let followed: Vec<_> =
        printed.lines().map(|line| pick(serde_json::from_str(line).unwrap())).collect();
    assert_eq!(
        (followed.len(), &followed),
        (4, &sandbox.metrics("job", "evaluation").into_iter().map(pick).collect())
    );
    sandbox.await_no_process();
}

#[test]
fn a_follower_ends_with_a_stopped_job_or_without_one() {
    let sandbox = with_clicks(1000);
    let job = sandbox.spawn(&format!("gradhive train --job-dir job {CLICKS} --model-def lr --num-epochs 1000000 --keep-checkpoint-max 1"));
    sandbox.await_training("job");
    let follower =
        sandbox.spawn("gradhive evaluate --follow job --validation-data test.csv --start-delay 1h");
    sandbox.spawn("gradhive stop job").wait().expect(0, "");
    job.wait().expect(3, "");
    let printed = follower.wait().expect(3, "the job has ended").stdout;
    assert!(
        printed.contains(&format!("The model of step {},", sandbox.summary("job").model_version)),
        "{printed}"
    );
    sandbox
        .run("gradhive evaluate --follow nothing --connect-timeout 0.2s")
        .expect(1, "no master has run");
}
