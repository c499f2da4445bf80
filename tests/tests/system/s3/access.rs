//! Where the keys for S3 come from, and what a mere reader of a job's folder can do.

use std::io::{BufRead, BufReader, Write};

use gradhive_rpc::proto::ProgressRequest;
use gradhive_rpc::{MasterClient, Peer, Token};
use gradhive_tests::{CLICKS, S3Server, clicks, wait_until, with_clicks};

use super::json;

const JOB: &str = "gradhive train --job-dir s3://bucket/job --model-def lr --num-epochs 4000000000";

fn variable(s3: &S3Server, name: &str) -> String {
    let variables = s3.variables();
    variables.split(' ').find_map(|word| word.strip_prefix(name)).unwrap()[1..].to_owned()
}

/// Profiles with the server's keys: in the files, from a program, and with a wrong one.
fn write_profiles(sandbox: &gradhive_tests::Sandbox, s3: &S3Server) {
    let [endpoint, key, secret] =
        ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
            .map(|name| variable(s3, name));
    let keys = |name, secret| {
        format!("[{name}]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
    };
    sandbox.write("aws-credentials", keys("default", &*secret) + &keys("wrong", "other"));
    sandbox.write(
        "keys.json",
        format!(r#"{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "{secret}"}}"#),
    );
    let sections = [
        "[default]",
        "[profile wrong]",
        "[profile program]\ncredential_process = cat keys.json",
        "[profile broken]\ncredential_process = false",
    ];
    sandbox.write(
        "aws-config",
        sections.map(|own| format!("{own}\nendpoint_url = {endpoint}\n")).concat(),
    );
}

#[test]
fn keys_and_the_endpoint_come_from_a_profile_unless_variables_have_keys() {
    let Some(s3) = S3Server::start() else { return };
    let sandbox = with_clicks(1);
    s3.put("train.csv", clicks(50, 1));
    write_profiles(&sandbox, &s3);
    let inspect = |variables: &str| {
        sandbox.run(&format!("{variables} gradhive inspect s3://bucket/train.csv"))
    };
    for variables in [
        "",
        "AWS_PROFILE=",
        "AWS_PROFILE=program",
        &format!("AWS_PROFILE=wrong {}", s3.variables()),
    ] {
        assert!(inspect(variables).expect(0, "").stdout.contains("row_id"));
    }
    inspect("AWS_PROFILE=wrong").expect(2, "S3 denies access");
    inspect("AWS_PROFILE=broken").expect(2, "the AWS profile gives no keys");
    inspect("AWS_PROFILE=absent").expect(2, "AWS_PROFILE names `absent`");
}

#[test]
fn the_folder_gives_control_only_with_the_masters_keys() {
    for has_lasting_keys in [true, false] {
        let Some(s3) = S3Server::start() else { return };
        let (home, elsewhere) = (with_clicks(500), with_clicks(1));
        write_profiles(&home, &s3);
        let keys = if has_lasting_keys { s3.variables() } else { "AWS_PROFILE=program".to_owned() };
        let job = home.spawn(&format!("{keys} {JOB} {CLICKS}"));
        wait_until("it trains", || s3.get("job/metrics.jsonl"));

        let stored = String::from_utf8(s3.get("job/token").unwrap()).unwrap();
        let addr = json(&s3, "job/master.json")["addr"].as_str().unwrap().to_owned();
        let refusal = tokio::runtime::Runtime::new().unwrap().block_on(async {
            let minute = std::time::Duration::from_secs(60);
            let master = Peer::master(&addr, &Token::new(&stored).unwrap(), minute).unwrap();
            let ask =
                |mut client: MasterClient| async move { client.progress(ProgressRequest {}).await };
            master.call(minute, ask).await.unwrap_err()
        });
        assert_eq!(refusal.code(), Some(tonic::Code::Unauthenticated));

        if !has_lasting_keys {
            write_profiles(&elsewhere, &s3);
            let pid = || json(&s3, "job/master.json")["pid"].clone();
            let (before, run) =
                (pid(), |line: &str| elsewhere.spawn(&format!("{keys} {line}")).wait());
            let said = run("gradhive status s3://bucket/job").expect(0, "").stdout;
            assert!(said.contains("you lack its token") && !said.contains("http://"), "{said}");
            run("gradhive stop s3://bucket/job").expect(2, "lack the token");
            // A refusal is no silence, for which it would replace the master.
            let follow = "gradhive train s3://bucket/job/job.toml --silence-timeout 2s";
            run(follow).expect(2, "lack the token");
            assert_eq!(pid(), before);
        }

        // Lasting keys work from any machine, and others from the user's own home.
        let place = if has_lasting_keys { &elsewhere } else { &home };
        place.spawn(&format!("{keys} gradhive stop s3://bucket/job")).wait().expect(0, "");
        job.wait().expect(3, "");
    }
}

#[test]
fn empty_keys_do_not_override_a_pods_role() {
    let Some(s3) = S3Server::start() else { return };
    let keys = serde_json::json!({
        "AccessKeyId": variable(&s3, "AWS_ACCESS_KEY_ID"),
        "SecretAccessKey": variable(&s3, "AWS_SECRET_ACCESS_KEY"),
        "Token": "",
        "Expiration": "2100-01-01T00:00:00Z",
    });
    // It stands for the agent that hands a pod its role's keys.
    let agent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let role = format!(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI=http://{}/ AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE=token",
        agent.local_addr().unwrap()
    );
    std::thread::spawn(move || {
        for mut client in agent.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            write!(client, "HTTP/1.0 200 OK\r\n\r\n{keys}").unwrap();
        }
    });
    let sandbox = gradhive_tests::Sandbox::default();
    sandbox.write("token", "of the pod");
    s3.put("train.csv", clicks(100, 1));
    let variables = format!("{} AWS_ACCESS_KEY_ID= AWS_SECRET_ACCESS_KEY= {role}", s3.variables());
    sandbox.run(&format!("{variables} gradhive inspect s3://bucket/train.csv")).expect(0, "");
}
