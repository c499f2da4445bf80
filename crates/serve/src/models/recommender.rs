//! What a pool needs to recommend items: its catalogue, and their vectors under each of its weights.

use std::sync::Arc;

use gradhive_core::Result;
use gradhive_data::RankingFiles;
use gradhive_data::request::{Records, RequestReader};
use gradhive_model::{Retrieval, Schema};
use gradhive_score::{Program, Query, Ranker, Scorer, Weights};

pub(crate) struct Recommender {
    /// For records that have only the user's features.
    pub reader: RequestReader,
    pub ranker: Ranker,
    /// Those features, and all of the model's.
    side: Arc<Schema>,
    schema: Arc<Schema>,
}

impl Recommender {
    pub(super) fn open(
        program: &Program,
        files: &RankingFiles,
        most_records: usize,
    ) -> Result<Self> {
        let schema = Arc::new(program.model.inputs.clone());
        let (mut side, has_histories) = (schema.side(false), schema.max_history().is_some());
        // Every item of a request's history has been seen, and not only the latest, which the model takes.
        side.sparse
            .iter_mut()
            .filter(|_| has_histories)
            .for_each(|own| own.recipe.max_length = None);
        let side = Arc::new(side);
        let mut reader = RequestReader::new(side.clone(), &program.settings, most_records)?;
        if has_histories {
            reader = reader.with_optional(Retrieval::HISTORY);
        }
        Ok(Self { reader, ranker: Ranker::open(schema.clone(), files)?, side, schema })
    }

    /// Has `scorer` make the items' vectors under `weights`, unless they have been made.
    pub(super) fn prepare(&self, weights: &Weights, scorer: &mut Scorer) -> Result<()> {
        if weights.item_vectors.get().is_none() {
            let vectors = scorer.item_vectors(weights, &self.ranker)?;
            weights.item_vectors.get_or_init(|| vectors);
        }
        Ok(())
    }

    /// Makes what its reader has decoded into records for the model, and says what is known of each user.
    pub(crate) fn complete(&self, records: &mut Records) -> Vec<Query> {
        records.recast(&self.side, &self.schema);
        let queries = self.ranker.queries(&mut records.columns, None);
        records.measure(&self.schema);
        queries
    }
}
