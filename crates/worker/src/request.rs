//! One holder's part of an exchange.

use gradhive_core::{Generation, ServerId};
use gradhive_rpc::Message;
use gradhive_rpc::proto::Chunk;
use gradhive_rpc::proto::exchange_request::Header;

/// Where a request goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The copy with this place in the placement.
    Holder(ServerId),
    /// The worker's own copy of the model, which answers all its pulls in an all-reduce job.
    OwnCopy,
}

/// It has its ids even where a ticket stands for them, since the server may have forgotten that.
#[derive(Clone, Debug)]
pub struct ServerRequest {
    /// Where it goes.
    pub to: Destination,
    pub(crate) header: Header,
    pub(crate) gradients: Vec<Chunk>,
    pub(crate) pushed_ids: Vec<Chunk>,
    pub(crate) pulled_ids: Vec<Chunk>,
    /// The most values that the reply can have.
    pub(crate) reply_values: usize,
}

impl ServerRequest {
    /// One that asks nothing yet.
    pub(crate) fn new(to: Destination, generation: Generation) -> Self {
        let server = if let Destination::Holder(id) = to { id.0 } else { 0 };
        let header = Header { generation: generation.0, server, ..Header::default() };
        let (gradients, pushed_ids, pulled_ids, reply_values) = Default::default();
        Self { to, header, gradients, pushed_ids, pulled_ids, reply_values }
    }

    /// The same push for the backup in `place`, which answered no pull and so gave no ticket.
    pub(crate) fn for_backup(&self, place: ServerId) -> Self {
        let mut request = Self { to: Destination::Holder(place), ..self.clone() }.with_ids();
        request.header.server = place.0;
        request.header.push.iter_mut().for_each(|push| push.ticket = 0);
        request
    }

    /// What is sent.
    pub fn message(&self) -> Message {
        let Header { push, pull, .. } = &self.header;
        let mut chunks = self.gradients.clone();
        if push.as_ref().is_some_and(|push| !push.omits_ids) {
            chunks.extend_from_slice(&self.pushed_ids);
        }
        if pull.as_ref().is_some_and(|pull| pull.ticket == 0) {
            chunks.extend_from_slice(&self.pulled_ids);
        }
        (self.header.clone(), chunks)
    }

    /// The same with all its ids, for a server that has forgotten a ticket.
    #[must_use]
    pub fn with_ids(mut self) -> Self {
        self.header.push.iter_mut().for_each(|push| push.omits_ids = false);
        self.header.pull.iter_mut().for_each(|pull| pull.ticket = 0);
        self
    }
}
