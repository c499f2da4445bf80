//! A real server over a real socket: a bad request gets an error status and changes nothing.

use std::time::Duration;

use gradhive_core::{Applied, Generation, Holder, Placement, Plan, Role, ServerId, ShardRange};
use gradhive_model::Table;
use gradhive_model::partition::partition_of;
use gradhive_model::spec::{ModelSpec, ShardConfig, TensorSpec};
use gradhive_rpc::proto::exchange_request::{Confirmation, Header, Pull, Push};
use gradhive_rpc::proto::parameter_server_client::ParameterServerClient;
use gradhive_rpc::proto::{self, Chunk, ExchangeRequest, read_request, write_request};
use gradhive_rpc::{Payload, ServerClient, Servers, Token, Wire};
use gradhive_tests::Sandbox;
use tonic::transport::Channel;
use tonic::{Code, Status};

const GENERATION: u64 = 5;

/// The server holds 2 dense values, and rows of width 1.
fn config() -> ShardConfig {
    let optimizer = "sgd(lr=1)".parse().ok();
    let table = Table::new("t", 1, ["f"])
        .with_initializer("zeros".parse().unwrap())
        .with_optimizer(optimizer.clone().unwrap());
    let tensors = vec![TensorSpec { name: "w".into(), aliases: vec![], shape: vec![4], optimizer }];
    let spec = ModelSpec { tensors, tables: vec![table], ..ModelSpec::default() };
    let plan = Plan::new(100, 1, 1, 1);
    ShardConfig {
        server: ServerId(0),
        range: ShardRange { dense: 0..2, partitions: 0..128 },
        spec,
        plan,
        seed: 0,
        sync_tolerance: Some(0),
        staleness_modulation: false,
        start: Default::default(),
        prior_steps: 0,
    }
}

fn id_in(partition: usize) -> u64 {
    (0..).find(|&id| partition_of(id) == partition).unwrap()
}

/// Pushes and confirms step 0.
fn good() -> (Header, Payload) {
    let push = Push { denominator: 1.0, records: 1, rows: vec![2], ..Push::default() };
    let confirmations = vec![Confirmation { lane: 0, until: 1 }];
    let header =
        Header { generation: GENERATION, push: Some(push), confirmations, ..Header::default() };
    (header, Payload { ids: vec![id_in(3), id_in(9)], values: vec![1.0, 2.0, 3.0, 4.0] })
}

fn messages((header, payload): (Header, Payload)) -> Vec<ExchangeRequest> {
    vec![ExchangeRequest { header: Some(header), chunk: payload.into_chunks().pop(), last: false }]
}

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

async fn exchange(client: &mut ServerClient, messages: Vec<ExchangeRequest>) -> Code {
    let first_answer = async {
        client.exchanges(futures_util::stream::iter(messages)).await?.into_inner().message().await
    };
    code(first_answer.await)
}

async fn load(client: &mut ServerClient, generation: u64, config: &ShardConfig) -> Code {
    code(client.load(proto::LoadRequest { shard: 0, generation, config: config.to_wire() }).await)
}

#[tokio::test]
async fn a_server_refuses_bad_requests_and_lives_on_unchanged() {
    let sandbox = Sandbox::default();
    // It stands in for a master that has yet to answer.
    let master = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let line = format!(
        "GRADHIVE_TOKEN=secret gradhive-ps --ps-id 0 --master-addr {}",
        master.local_addr().unwrap()
    );
    let addr = sandbox.spawn(&line).addr();
    let channel = Channel::from_shared(format!("http://{addr}")).unwrap().connect_lazy();
    let token = Token::new("secret").unwrap();
    let client = &mut ParameterServerClient::with_interceptor(channel.clone(), token.clone());

    assert_eq!(exchange(client, messages(good())).await, Code::FailedPrecondition);
    assert_eq!(load(client, GENERATION, &config()).await, Code::Ok);
    assert_eq!(load(client, GENERATION - 1, &config()).await, Code::Aborted);
    let impossible = ShardConfig { plan: Plan::new(0, 0, 0, 0), ..config() };
    assert_eq!(load(client, GENERATION + 1, &impossible).await, Code::InvalidArgument);
    check_credentials(channel).await;
    check_reads_and_writes(client).await;
    client
        .advance(proto::AdvanceRequest {
            shard: 0,
            generation: GENERATION,
            limit: 2,
            rate_scale: 1.0,
        })
        .await
        .unwrap();
    check_exchanges(client).await;

    let holder = Holder { role: Role::Server(0), addr: addr.clone() };
    let placement = Placement::new(Generation(GENERATION), 4, vec![vec![holder]]);
    let servers = Servers::new(&placement, &token, Duration::ZERO).unwrap();
    let state = async |client: &mut ServerClient| {
        let totals = client
            .observe(proto::ObserveRequest { shard: 0, generation: GENERATION, await_version: 0 })
            .await;
        let totals = totals.unwrap().into_inner();
        (
            Applied::from(totals.applied.unwrap()).version(),
            totals.rows[0],
            servers.read_dense(0..2).await.unwrap(),
        )
    };
    assert_eq!(state(client).await, (0, 0, vec![0.0, 0.0]));
    for _repeat in 0..2 {
        assert_eq!(exchange(client, messages(good())).await, Code::Ok);
        assert_eq!(load(client, GENERATION, &config()).await, Code::Ok);
        assert_eq!(state(client).await, (1, 2, vec![-1.0, -2.0]));
    }
    check_exchanges_in_one_call(client).await;
    assert_eq!(state(client).await, (1, 2, vec![-1.0, -2.0]));
    let adopt = |generation| proto::AdoptRequest { generation, ..Default::default() };
    let held = client.adopt(adopt(GENERATION + 1)).await.unwrap().into_inner();
    assert_eq!((held.loaded_in, held.version), (GENERATION, 1));
    assert_eq!(exchange(client, messages(good())).await, Code::Aborted);
    assert_eq!(code(client.adopt(adopt(GENERATION)).await), Code::Aborted);
    let unpaused = proto::SaveRequest {
        shard: 0,
        generation: GENERATION + 1,
        serial: 1,
        folder: "x".into(),
        parent: String::new(),
        stay_paused: false,
    };
    assert_eq!(code(client.save(unpaused).await), Code::InvalidArgument);
    assert_eq!(load(client, GENERATION + 1, &config()).await, Code::Ok);
}

/// By the generated client. Step 0 has been applied.
async fn check_exchanges_in_one_call(client: &mut ServerClient) {
    let pull = Some(Pull { step: 1, dense: true, rows: vec![0], ..Pull::default() });
    let pull = (Header { generation: GENERATION, pull, ..Header::default() }, Payload::default());
    let misaddressed = (Header { server: 1, ..good().0 }, good().1);
    let requests = [good(), pull.clone(), misaddressed, pull].into_iter().flat_map(messages);
    let requests = requests.map(|message| ExchangeRequest { last: true, ..message });
    let mut answers =
        client.exchanges(futures_util::stream::iter(requests)).await.unwrap().into_inner();
    let (mut lasts, mut pulled) = (Vec::new(), Payload::default());
    let refusal = loop {
        match answers.message().await.transpose().unwrap() {
            Ok(answer) => {
                lasts.push(answer.last);
                pulled.add(&answer.chunk.unwrap_or_default()).unwrap();
            }
            Err(refusal) => break refusal.code(),
        }
    };
    assert_eq!(lasts, [true, false, true]);
    assert_eq!((pulled.values, refusal), (vec![-1.0, -2.0], Code::OutOfRange));
}

async fn check_credentials(channel: Channel) {
    let end = proto::PingRequest { job_ended: true, dismissed: 0, from_worker: false };
    let mut stranger =
        ParameterServerClient::with_interceptor(channel.clone(), Token::new("other").unwrap());
    assert_eq!(exchange(&mut stranger, messages(good())).await, Code::Unauthenticated);
    let mut plain = ParameterServerClient::new(channel);
    assert_eq!(code(plain.ping(end).await), Code::Unauthenticated);

    let mut older = tonic::Request::new(end);
    older.metadata_mut().insert("authorization", "Bearer secret".parse().unwrap());
    older.metadata_mut().insert("gradhive-protocol", "1".parse().unwrap());
    let message = plain.ping(older).await.unwrap_err().message().to_owned();
    let own = gradhive_rpc::PROTOCOL_VERSION;
    let expected = format!("speaks protocol 1, but this process speaks {own}");
    assert!(message.contains(&expected), "{message}");
}

async fn check_reads_and_writes(client: &mut ServerClient) {
    use read_request::{Dense, Partition, Source};
    use write_request::Target;
    for source in [
        None,
        Some(Source::Dense(Dense { start: 2, end: 1 })),
        Some(Source::Dense(Dense { start: 0, end: u64::MAX })),
        Some(Source::Partition(Partition { table: 1, partition: 0 })),
        Some(Source::Partition(Partition { table: 0, partition: 9999 })),
    ] {
        let answer =
            client.read(proto::ReadRequest { shard: 0, generation: GENERATION, source }).await;
        assert_eq!(code(answer), Code::InvalidArgument, "{source:?}");
    }
    for target in
        [None, Some(Target::DenseOffset(u64::MAX)), Some(Target::Table(0)), Some(Target::Table(7))]
    {
        let chunk = good().1.into_chunks().pop();
        let answer = client
            .write(proto::WriteRequest {
                shard: 0,
                generation: GENERATION,
                server: 0,
                target,
                chunk,
            })
            .await;
        assert_eq!(code(answer), Code::InvalidArgument, "{target:?}");
    }
}

async fn check_exchanges(client: &mut ServerClient) {
    fn push(header: &mut Header) -> &mut Push {
        header.push.as_mut().unwrap()
    }
    let damages: [fn(&mut Header, &mut Payload); 16] = [
        |_, payload| payload.values.truncate(3),
        |_, payload| payload.values.push(1.0),
        |_, payload| payload.values[3] = f32::NAN,
        |_, payload| payload.ids.reverse(),
        |_, payload| payload.ids[1] = id_in(200),
        |header, _| push(header).rows = vec![],
        |header, _| push(header).rows = vec![u32::MAX],
        |header, _| push(header).lane = 1,
        |header, _| push(header).step = 1,
        |header, _| push(header).step = u64::MAX,
        |header, _| push(header).denominator = -1.0,
        |header, _| push(header).absent = vec![9],
        |header, _| header.confirmations[0].lane = 7,
        |header, _| header.confirmations[0].until = 2,
        |header, _| header.confirmations[0].until = u64::MAX,
        |header, _| header.pull = Some(Pull { rows: vec![5], ..Pull::default() }),
    ];
    for (number, damage) in damages.into_iter().enumerate() {
        let (mut header, mut payload) = good();
        damage(&mut header, &mut payload);
        assert_eq!(
            exchange(client, messages((header, payload))).await,
            Code::InvalidArgument,
            "damage {number}"
        );
    }
    let misaddressed = (Header { server: 1, ..good().0 }, good().1);
    assert_eq!(exchange(client, messages(misaddressed)).await, Code::OutOfRange);
    let torn = Some(Chunk { values: vec![0; 3].into(), ..Chunk::default() });
    for messages in [
        vec![ExchangeRequest { last: true, ..ExchangeRequest::default() }],
        vec![ExchangeRequest::default()],
        vec![ExchangeRequest { header: Some(good().0), chunk: torn, last: false }],
    ] {
        assert_eq!(exchange(client, messages).await, Code::InvalidArgument);
    }
}
