//! What a server leaves off the wire, because it or the worker has that already.

use std::path::Path;
use std::sync::Arc;

use gradhive_core::{Generation, Plan, ServerId, ShardRange, ShardRef};
use gradhive_model::Table;
use gradhive_model::floats::Floats;
use gradhive_model::partition::partition_of;
use gradhive_model::spec::{ModelSpec, ShardConfig, TensorSpec};
use gradhive_ps::{Accepted, Server, Storage};
use gradhive_rpc::Selection;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::{Confirmation, Header, Pull, Push};
use gradhive_rpc::proto::exchange_response::{self, Outcome};
use gradhive_storage::store::Location;

struct Unused;

impl Storage for Unused {
    fn locate(&self, path: &Path) -> Location {
        path.into()
    }

    fn spawn(&self, _: Box<dyn FnOnce() + Send>) {}
}

/// Zeros under plain SGD with a rate of 1: a buffer of 20 values, one weight, and rows of width 1.
fn server(max_age: Option<u32>) -> Server {
    let tensor = |name: &str, len, optimizer: &str| TensorSpec {
        name: name.into(),
        aliases: vec![],
        shape: vec![len],
        optimizer: optimizer.parse().ok(),
    };
    let table = Table::new("t", 1, ["f"]).with_initializer("zeros".parse().unwrap());
    let mut table = table.with_optimizer("sgd(lr=1)".parse().unwrap());
    table.bounds.max_age = max_age;
    let tensors = vec![tensor("buffer", 20, ""), tensor("weight", 1, "sgd(lr=1)")];
    let spec = ModelSpec { tensors, tables: vec![table], ..ModelSpec::default() };
    let config = ShardConfig {
        server: ServerId(0),
        range: ShardRange::whole(spec.dense_len()),
        spec,
        plan: Plan::new(8, 1, 1, 1),
        seed: 0,
        sync_tolerance: Some(0),
        staleness_modulation: false,
        start: Default::default(),
        prior_steps: 0,
    };
    let server = Server::new(ServerId(0), Arc::new(Unused));
    server.load(ShardRef::first(Generation(0)), config).unwrap();
    server.advance(ShardRef::first(Generation(0)), 8, 1.0).unwrap();
    server
}

/// In partition order.
fn ids(partitions: &[usize]) -> Vec<u64> {
    partitions.iter().map(|&own| (0..).find(|&id| partition_of(id) == own).unwrap()).collect()
}

fn ask(
    server: &Server,
    header: Header,
    ids: Vec<u64>,
    values: &[f32],
) -> (exchange_response::Header, Vec<f32>) {
    let chunks = vec![Chunk::of_ids(ids), Chunk::of_values(Floats::new(values.to_vec()))];
    let (mut reply, mut values) =
        (Accepted::whole(server, header, chunks).unwrap().whole_reply().unwrap(), Vec::new());
    reply.values.move_to(&mut values, reply.values.count());
    (reply.header, values)
}

fn pull(server: &Server, pull: Pull, ids: Vec<u64>) -> (exchange_response::Header, Vec<f32>) {
    ask(server, Header { pull: Some(pull), ..Header::default() }, ids, &[])
}

/// Pushes and confirms.
fn push(server: &Server, push: Push, ids: Vec<u64>, values: &[f32]) -> Outcome {
    let confirmations = vec![Confirmation { lane: 0, until: push.step + 1 }];
    let push = Some(Push { denominator: 1.0, ..push });
    ask(server, Header { push, confirmations, ..Header::default() }, ids, values).0.outcome()
}

fn sent(header: &exchange_response::Header) -> Vec<usize> {
    Selection(header.sent_rows.clone()).within(0..3)
}

#[test]
fn a_ticket_stands_for_a_pulls_ids_until_their_push_has_been_taken() {
    let server = server(None);
    let ticket = pull(&server, Pull { rows: vec![2], ..Pull::default() }, ids(&[1, 2])).0.ticket;
    let short =
        Push { rows: vec![2], absent: vec![0, 1], ticket, omits_ids: true, ..Push::default() };
    assert_eq!(push(&server, short.clone(), vec![], &[1.0, 2.0]), Outcome::Done);
    assert_eq!(push(&server, short, vec![], &[1.0, 2.0]), Outcome::UnknownTicket);
    let rows = pull(&server, Pull { step: 1, rows: vec![3], ..Pull::default() }, ids(&[1, 2, 3])).1;
    assert_eq!(rows, [-1.0, -2.0, 0.0]);
}

#[test]
fn an_early_pull_leaves_out_what_the_step_will_change_and_the_late_one_has_all_that_it_did() {
    // The step's pull tells of partition 1's row, but its push has partition 2's too.
    for (max_age, early_rows, late_rows) in
        [(None, vec![1, 2], vec![0, 1]), (Some(5), vec![], vec![0, 1, 2])]
    {
        let (server, next) = (server(max_age), Pull { step: 1, rows: vec![3], ..Pull::default() });
        pull(&server, Pull { rows: vec![1], ..Pull::default() }, ids(&[1]));
        let (early, values) = pull(&server, Pull { early: true, ..next.clone() }, ids(&[1, 2, 3]));
        assert_eq!((sent(&early), values.len()), (early_rows.clone(), early_rows.len()));

        let late = Pull { ticket: early.ticket, ..next };
        assert_eq!(pull(&server, late.clone(), vec![]).0.outcome(), Outcome::NotYet);
        let both = Push { rows: vec![2], absent: vec![0, 1], ..Push::default() };
        push(&server, both, ids(&[1, 2]), &[1.0, 2.0]);
        let (late, values) = pull(&server, late, vec![]);
        assert_eq!(
            (sent(&late), &values[..]),
            (late_rows.clone(), &[-1.0, -2.0, 0.0][..late_rows.len()])
        );
    }
}

#[test]
fn a_tensor_that_the_worker_keeps_is_left_out_until_a_step_changes_it() {
    let server = server(None);
    let dense = |step| {
        pull(
            &server,
            Pull { step, dense: true, rows: vec![0], kept: vec![0], ..Pull::default() },
            vec![],
        )
    };
    push(&server, Push { rows: vec![0], absent: vec![0], ..Push::default() }, vec![], &[3.0]);
    let (header, values) = dense(1);
    assert_eq!((header.unchanged, values), (vec![0], vec![-3.0]));

    let with_gap = [vec![7.0; 20], vec![0.0; 12]].concat();
    push(
        &server,
        Push { step: 1, rows: vec![0], absent: vec![1], ..Push::default() },
        vec![],
        &with_gap,
    );
    let (header, values) = dense(2);
    assert_eq!((header.unchanged, values), (vec![], [with_gap, vec![-3.0]].concat()));
}
