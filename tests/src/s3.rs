//! SeaweedFS on loopback, with test keys and the bucket `bucket`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;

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

    /// The same, for a way to the server that shows each request's first line to `rule`. That may take its
    /// time, and may give a status and an error code to answer with in the server's place.
    pub fn behind_proxy(
        &self,
        rule: impl Fn(&str) -> Option<Refusal> + Send + Sync + 'static,
    ) -> String {
        let (listener, rule, port) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(rule), self.port);
        let variables = s3_variables(listener.local_addr().unwrap().port());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let rule = rule.clone();
                // An error only means that one side has hung up.
                std::thread::spawn(move || relay(client, port, &*rule).is_ok());
            }
        });
        variables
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

/// An HTTP status, and S3's code for the error.
type Refusal = (u16, &'static str);

/// Passes one request on to the server at `port`, and its answer back.
fn relay(client: TcpStream, port: u16, rule: &dyn Fn(&str) -> Option<Refusal>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let lines = client.by_ref().lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    client.read_exact(&mut body)?;
    let request = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
    if let Some((status, code)) = rule(request) {
        let error = format!("<Error><Code>{code}</Code></Error>");
        let error = if request.starts_with("HEAD") { "" } else { &error };
        let headers = format!("connection: close\r\ncontent-length: {}", error.len());
        return write!(client.get_mut(), "HTTP/1.1 {status} Refused\r\n{headers}\r\n\r\n{error}");
    }
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    server.write_all((head.join("\r\n") + "\r\nconnection: close\r\n\r\n").as_bytes())?;
    server.write_all(&body)?;
    io::copy(&mut server, client.get_mut()).map(drop)
}
