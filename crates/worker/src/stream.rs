//! Gets a stream's minibatches from the master, which alone reads it.

use std::sync::Arc;
use std::time::Duration;

use gradhive_core::{Error, Generation, MinibatchId};
use gradhive_model::values::Columns;
use gradhive_model::{Batch, Schema};
use gradhive_rpc::{MasterClient, Peer, Wire, proto};
use tokio::runtime::Handle;
use tonic::Code;

use crate::access::Halt;

const DEADLINE: Duration = Duration::from_secs(30);

pub(crate) struct StreamReader {
    pub master: Peer<MasterClient>,
    /// That of the heartbeat, whose connection this shares.
    pub runtime: Handle,
    pub schema: Arc<Schema>,
}

impl StreamReader {
    /// The batch has no records if its step is too short to give that lane any.
    pub(crate) fn read(
        &self,
        generation: Generation,
        minibatch: MinibatchId,
    ) -> Result<Batch, Halt> {
        let request = proto::MinibatchRequest { generation: generation.0, minibatch: minibatch.0 };
        let attempt = |mut client: MasterClient| async move { client.minibatch(request).await };
        let records = match self.runtime.block_on(self.master.call(DEADLINE, attempt)) {
            Err(error) if error.code() == Some(Code::FailedPrecondition) => {
                return Err(Halt::Superseded);
            }
            answer => answer?.into_inner(),
        };
        let columns =
            Columns::from_wire(records).map_err(|status| Error::failed(status.message()))?;
        Ok(columns.into_batch(self.schema.clone()))
    }
}
