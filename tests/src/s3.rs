//! SeaweedFS on loopback, with test keys and the bucket `bucket`.

use std::net::TcpListener;
use std::process::Command;

use crate::{Process, Sandbox, test_tool, wait_until};

const KEY: &str = "test-key";
const SECRET: &str = "test-secret";

/// The words that point a command at the server on `port`, and at nothing else.
pub fn s3_variables(port: u16) -> String {
    format!(
        "AWS_ENDPOINT_URL=http://127.0.0.1:{port} AWS_ACCESS_KEY_ID={KEY} AWS_SECRET_ACCESS_KEY={SECRET} \
         AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true"
    )
}

/// It ends when dropped.
pub struct S3Server {
    port: u16,
    home: Sandbox,
}

impl S3Server {
    /// `None` if the test is skipped.
    pub fn start() -> Option<Self> {
        let weed = test_tool("weed")?;
        // Another test may take a port before the server does.
        Some(wait_until("SeaweedFS starts", || Self::attempt(&weed.to_string_lossy())))
    }

    fn attempt(weed: &str) -> Option<Self> {
        let home = Sandbox::default();
        let identity = format!(
            r#"{{"name": "test", "credentials": [{{"accessKey": "{KEY}", "secretKey": "{SECRET}"}}], "actions": ["Admin"]}}"#
        );
        home.write("keys.json", format!(r#"{{"identities": [{identity}]}}"#));
        let ports = [(); 8]
            .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
            .map(|held| held.local_addr().unwrap().port());
        let services = ["s3", "master", "volume", "filer"].into_iter().zip(ports.chunks(2));
        let flags: String = services
            .map(|(name, own)| format!(" -{name}.port={} -{name}.port.grpc={}", own[0], own[1]))
            .collect();
        let mut process: Process = home.spawn(&format!(
            "{weed} server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.config=keys.json \
             -s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock -volume.max=50 -volume.minFreeSpace=0 \
             -master.volumeSizeLimitMB=256{flags}"
        ));
        let server = Self { port: ports[0], home };
        let is_up =
            wait_until("SeaweedFS takes an object", || match process.child.try_wait().unwrap() {
                Some(_) => Some(false),
                None => {
                    server.call("PUT", "", &[]);
                    server.call("PUT", "ready", &["--data", "yes"]).map(|_| true)
                }
            });
        is_up.then_some(server)
    }

    /// The words to begin a command line with.
    pub fn variables(&self) -> String {
        s3_variables(self.port)
    }

    /// An object, if it exists.
    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        self.call("GET", key, &[])
    }

    /// Writes an object.
    pub fn put(&self, key: &str, contents: impl AsRef<[u8]>) {
        self.home.write("upload", contents);
        self.call(
            "PUT",
            key,
            &["--data-binary", &format!("@{}", self.home.path("upload").display())],
        )
        .unwrap();
    }

    fn call(&self, method: &str, key: &str, more: &[&str]) -> Option<Vec<u8>> {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail",
            "--max-time",
            "60",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--request",
            method,
        ])
        .args([
            "--user",
            &format!("{KEY}:{SECRET}"),
            "--header",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ])
        .args(more)
        .arg(format!("http://127.0.0.1:{}/bucket/{key}", self.port).trim_end_matches('/'));
        Some(curl.output().expect("curl is installed"))
            .filter(|done| done.status.success())
            .map(|done| done.stdout)
    }
}
