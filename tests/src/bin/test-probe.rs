//! Tries to read a server's first weight, and then to write it, with the job's token.
//!
//! Usage: `test-probe ADDR [AUTHORITY_DIR [IDENTITY_DIR]]`. With no folder it speaks plain HTTP/2.

use gradhive_rpc::Token;
use gradhive_rpc::proto::parameter_server_client::ParameterServerClient;
use gradhive_rpc::proto::{ReadRequest, WriteRequest, read_request};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let file = |folder: &str, name: &str| std::fs::read(format!("{folder}/{name}"));
    let mut endpoint = Endpoint::from_shared(format!(
        "http{}://{}",
        if args.len() > 1 { "s" } else { "" },
        args[0]
    ))?;
    if let Some(authority) = args.get(1) {
        let mut tls = ClientTlsConfig::new()
            .domain_name("gradhive")
            .ca_certificate(Certificate::from_pem(file(authority, "ca.crt")?));
        if let Some(own) = args.get(2) {
            tls = tls.identity(Identity::from_pem(file(own, "tls.crt")?, file(own, "tls.key")?));
        }
        endpoint = endpoint.tls_config(tls)?;
    }
    let token = Token::new(&std::env::var("GRADHIVE_TOKEN")?)?;
    let mut client = ParameterServerClient::with_interceptor(endpoint.connect_lazy(), token);
    let source = Some(read_request::Source::Dense(read_request::Dense { start: 0, end: 1 }));
    let mut has_read = false;
    for generation in 1..10 {
        if let Ok(answer) = client.read(ReadRequest { generation, shard: 0, source }).await {
            has_read |= answer.into_inner().message().await?.is_some();
        }
    }
    // It names no target, so a server that hears it refuses it. A status with a source was made on this side.
    let write = client.write(WriteRequest::default()).await;
    let was_heard = write.is_err_and(|status| {
        std::error::Error::source(&status).is_none() && status.code() != tonic::Code::Cancelled
    });
    println!("read: {has_read}, write heard: {was_heard}");
    Ok(())
}
