//! Makes the coordinator's calls to servers, and to workers' copies of the model.

use std::path::Path;
use std::time::Duration;

use gradhive_control::{Answer, Call, Holding, Observation, RestoreStatus, SnapshotSize};
use gradhive_core::{Error, Generation, Holder, Result, Role, ShardRef};
use gradhive_rpc::{Peer, ServerClient, Token, Wire, proto, steps_to_wire};
use tonic::{Code, Response, Status};

const DEADLINE: Duration = Duration::from_secs(10);
/// Loading frees the last model, and allocates the whole dense share.
const LOAD_DEADLINE: Duration = Duration::from_secs(120);
/// Regrouping may copy a whole model.
const COPY_DEADLINE: Duration = Duration::from_secs(3600);
const PING_DEADLINE: Duration = Duration::from_secs(1);
/// A call to a server is retried until the coordinator gives that server up, and cancels the call.
const UNTIL_CANCELLED: Duration = Duration::from_secs(10 * 365 * 86_400);

/// How long calls to a process in `role` are retried. A worker is given up on by its heartbeats, which
/// may go on while its port is out of reach, so calls to it need a limit of their own.
pub(crate) fn retry_time(role: Role, silence_timeout: Duration) -> Duration {
    if let Role::Worker(_) = role { 3 * silence_timeout } else { UNTIL_CANCELLED }
}

/// What a process holds, from its answer to `Adopt`.
pub fn holding(answer: proto::AdoptResponse) -> Holding {
    let proto::AdoptResponse { loaded_in, moved_in, version, held_lanes } = answer;
    Holding {
        loaded_in: Generation(loaded_in),
        moved_in: Generation(moved_in),
        version,
        held_lanes,
    }
}

/// A server's counters, from its answer to `Observe`.
pub fn observation(answer: proto::ObserveResponse) -> Observation {
    let proto::ObserveResponse { applied, rows, waiting_ids, held_lanes, staleness } = answer;
    let proto::Staleness { pushes, steps: stale_steps } = staleness.unwrap_or_default();
    Observation {
        applied: applied.unwrap_or_default().into(),
        rows,
        waiting_ids,
        held_lanes,
        pushes,
        stale_steps,
    }
}

/// The size of a shard's next file, from its answer to `Measure`.
pub fn snapshot_size(answer: proto::MeasureResponse) -> SnapshotSize {
    SnapshotSize { whole_bytes: answer.whole_bytes, increment_bytes: answer.increment_bytes }
}

/// Makes `call`, with retries.
pub(crate) async fn call(peer: &Peer<ServerClient>, at: ShardRef, call: &Call) -> Result<Answer> {
    let deadline = match call {
        Call::Load(_) | Call::Fill(_) => LOAD_DEADLINE,
        Call::Regroup { .. } => COPY_DEADLINE,
        _ => DEADLINE,
    };
    let error = match peer.call(deadline, |client| attempt(client, at, call)).await {
        Ok(answer) => return Ok(answer),
        Err(error) => error,
    };
    let cause = error.message().unwrap_or_default();
    match (call, error.code()) {
        (Call::Restore { .. }, Some(Code::DataLoss)) => {
            Ok(Answer::Restore(RestoreStatus::Damaged(cause.into())))
        }
        (Call::Saved { .. }, Some(Code::Internal)) => {
            Err(Error::failed(cause).within("a checkpoint failed"))
        }
        (Call::Publish { .. }, Some(Code::Internal)) => {
            Err(Error::failed(cause).within("publishing failed"))
        }
        _ => Err(error.into()),
    }
}

async fn attempt(mut client: ServerClient, at: ShardRef, call: &Call) -> Result<Answer, Status> {
    let (generation, shard) = (at.generation.0, at.shard.0);
    let text = |folder: &Path| folder.to_string_lossy().into_owned();
    let applied = |answer: Response<proto::PauseResponse>| {
        Answer::Applied(answer.into_inner().applied.unwrap_or_default().into())
    };
    Ok(match *call {
        Call::Adopt { moved_in: Generation(moved_in), keeps_checkpoint } => {
            let request = proto::AdoptRequest { generation, moved_in, keeps_checkpoint };
            Answer::Holding(holding(client.adopt(request).await?.into_inner()))
        }
        Call::Fill(ref round) => {
            let request: proto::FillRequest = round.to_wire();
            Answer::Found(client.fill(request).await?.get_ref().done)
        }
        Call::Measure { ref parent } => {
            let request = proto::MeasureRequest { generation, shard, parent: text(parent) };
            Answer::Size(snapshot_size(client.measure(request).await?.into_inner()))
        }
        Call::Load(ref config) => {
            client.load(proto::LoadRequest { generation, shard, config: config.to_wire() }).await?;
            Answer::Done
        }
        Call::Restore { ref folder, ref reshapings } => {
            let (folder, reshapings) = (text(folder), reshapings.to_wire());
            let answer = client
                .restore(proto::RestoreRequest { generation, shard, folder, reshapings })
                .await?;
            Answer::Restore(if answer.get_ref().done {
                RestoreStatus::Done
            } else {
                RestoreStatus::Reading
            })
        }
        Call::Regroup { ref placement, rank, copy } => {
            client
                .regroup(proto::RegroupRequest { placement: Some(placement.into()), rank, copy })
                .await?;
            Answer::Done
        }
        Call::Advance { limit, rate_scale } => {
            client.advance(proto::AdvanceRequest { generation, shard, limit, rate_scale }).await?;
            Answer::Done
        }
        Call::Observe { await_version } => {
            let answer =
                client.observe(proto::ObserveRequest { generation, shard, await_version }).await?;
            Answer::Observation(observation(answer.into_inner()))
        }
        Call::Pause { serial } => {
            applied(client.pause(proto::PauseRequest { generation, shard, serial }).await?)
        }
        Call::Align { serial, ref steps } => {
            let steps = steps_to_wire(steps.clone());
            applied(client.align(proto::AlignRequest { generation, shard, serial, steps }).await?)
        }
        Call::Save { serial, ref folder, ref parent, stay_paused } => {
            let [folder, parent] =
                [folder, parent].map(|own| own.as_deref().map(text).unwrap_or_default());
            client
                .save(proto::SaveRequest { generation, shard, serial, folder, parent, stay_paused })
                .await?;
            Answer::Done
        }
        Call::Saved { ref folder } => {
            let answer = client
                .saved(proto::SavedRequest { generation, shard, folder: text(folder) })
                .await?;
            Answer::Saved(Wire::from_wire(answer.into_inner().file)?)
        }
        Call::Publish { serial, tracks, ref file } => {
            let file = file.as_deref().map(text).unwrap_or_default();
            let answer = client
                .publish(proto::PublishRequest { generation, shard, serial, tracks, file })
                .await?;
            Answer::Written(Wire::from_wire(answer.into_inner().file)?)
        }
    })
}

/// A connection on which each ping gets one attempt.
pub(crate) fn connect_to_ping(to: &Holder, token: &Token) -> Result<Peer<ServerClient>> {
    Peer::holder(to, token, Duration::ZERO)
}

pub(crate) async fn ping(
    peer: &Peer<ServerClient>,
    request: proto::PingRequest,
) -> Result<proto::ServerState> {
    let attempt = |mut client: ServerClient| async move { client.ping(request).await };
    Ok(peer.call(PING_DEADLINE, attempt).await?.into_inner())
}

/// Tells the server of `incarnation` that it may exit. One that isn't reached hears it when it next
/// registers, or gives up by itself.
pub(crate) async fn dismiss((server, incarnation): (Holder, u64), token: Token, job_ended: bool) {
    if let Ok(peer) = connect_to_ping(&server, &token) {
        let _ = ping(
            &peer,
            proto::PingRequest { job_ended, dismissed: incarnation, from_worker: false },
        )
        .await;
    }
}
