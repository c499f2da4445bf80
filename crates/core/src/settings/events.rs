//! The columns of a job that learns which items to recommend, and how long such a job trains.

use serde_json::Value;

use super::Settings;
use super::check::refuse_if;
use crate::{Error, Params, Result};

/// Of a history, unless the job gives a `max_length`.
const USUAL_LENGTH: u32 = 50;
/// Attention takes memory for each pair of a history's items.
const MOST_LENGTH: u32 = 4096;

/// The columns of a log of events.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventColumns {
    /// Absent if it is to be guessed from the columns' names.
    pub user: Option<String>,
    /// The item's id, and then any other features of the item. Never empty.
    pub item: Vec<String>,
    /// If there is one, the job trains on each user's history.
    pub time: Option<String>,
    /// Of a history.
    pub max_length: u32,
    /// False for a `two_tower` that may only be meant to predict a label.
    pub is_for_retrieval: bool,
}

/// A name such as `0` is parsed as a number.
fn name_in(value: Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl EventColumns {
    fn read(params: &mut Params) -> Result<Self> {
        let user = params.optional("user")?.map(name_in);
        let item = match params.optional("item")? {
            Some(Value::Array(names)) => names.into_iter().map(name_in).collect(),
            name => Vec::from_iter(name.map(name_in)),
        };
        let time = params.optional("time")?.map(name_in);
        let max_length = params.get("max_length", USUAL_LENGTH)?;
        Ok(Self { user, item, time, max_length, is_for_retrieval: true })
    }

    fn check(self, needs_time: bool) -> Result<Self> {
        let is_log = needs_time || self.time.is_some();
        refuse_if(
            self.item.is_empty() || (is_log && (self.user.is_none() || self.time.is_none())),
            "name the columns of the log, as in 'user=user_id,item=item_id,time=timestamp'",
        )?;
        refuse_if(is_log && self.item.len() > 1, "a history holds only ids, so give one `item`")?;
        refuse_if(
            !(1..=MOST_LENGTH).contains(&self.max_length),
            &format!("`max_length` must be from 1 to {MOST_LENGTH}"),
        )?;
        let names = self.user.iter().chain(&self.item).chain(&self.time);
        let mut seen = std::collections::HashSet::new();
        refuse_if(
            !names.into_iter().all(|name| seen.insert(name.to_lowercase())),
            "`user`, `item` and `time` must name different columns",
        )?;
        Ok(self)
    }
}

impl Settings {
    /// The columns in `--events`. The built-in models for retrieval take them as their parameters,
    /// but the master needs them before any model can be built.
    pub fn event_columns(&self) -> Result<Option<EventColumns>> {
        let built_in = Some(self.model_def.as_str()).filter(|_| self.model_zoo.is_none());
        let in_params = |error: Error| error.within("--model-params");
        let from_params = || EventColumns::read(&mut self.model_params.clone()).map_err(in_params);
        match (self.events.clone(), built_in) {
            (Some(mut params), _) => {
                let read = EventColumns::read(&mut params).and_then(|columns| {
                    params.finish()?;
                    columns.check(false)
                });
                read.map(Some).map_err(|error| error.within("--events"))
            }
            (None, Some("sasrec")) => from_params()?.check(true).map(Some).map_err(in_params),
            (None, Some("two_tower")) => {
                let columns = from_params()?;
                let is_for_retrieval = columns.user.is_some() || self.ranks_catalogue();
                let columns = EventColumns { time: None, is_for_retrieval, ..columns };
                let is_named = !columns.item.is_empty();
                refuse_if(
                    !is_named,
                    "two_tower needs features of both the user and the item; \
                     name the item's, as in --model-params 'item=[item_id,category]'",
                )?;
                columns.check(false).map(Some).map_err(in_params)
            }
            _ => Ok(None),
        }
    }

    /// Whether the job asks for a ranking of the whole catalogue.
    pub fn ranks_catalogue(&self) -> bool {
        let mut metrics = self.metrics.0.iter().chain(&self.monitor);
        !self.candidates.0.is_empty()
            || metrics.any(|name| name.starts_with("ndcg@") || name.starts_with("hit@"))
    }

    /// Whether the job may be one for retrieval, whose number of epochs and size of a step go by its data.
    pub(super) fn may_retrieve(&self) -> bool {
        self.event_columns().is_ok_and(|columns| columns.is_some()) && !self.is_stream()
    }

    /// Whether the job trains on histories.
    pub fn has_histories(&self) -> bool {
        self.event_columns().is_ok_and(|columns| columns.is_some_and(|own| own.time.is_some()))
    }

    pub(super) fn check_events(&self) -> Result<()> {
        let (has_columns, has_histories) = (self.event_columns()?.is_some(), self.has_histories());
        for (given, flag) in
            [(!self.candidates.0.is_empty(), "--candidates"), (self.include_seen, "--include-seen")]
        {
            let message = format!(
                "{flag} is for a model that recommends items; use sasrec or two_tower, or give your own model --events"
            );
            refuse_if(given && !has_columns, &message)?;
        }
        refuse_if(
            self.hold_out_last.is_some() && !has_histories,
            "--hold-out-last needs a model that trains on histories, such as sasrec; use --validation-split",
        )?;
        refuse_if(
            self.hold_out_last.is_some()
                && (self.validation_split.is_some() || !self.validation_data.0.is_empty()),
            "--hold-out-last gives the data to evaluate on; drop it, or --validation-data and --validation-split",
        )?;
        let keeps_values = self.features.values().any(|own| own.keep_values == Some(true));
        for (given, what) in [
            (has_histories, "a model of histories"),
            (!self.candidates.0.is_empty(), "--candidates"),
            (keeps_values, "`keep_values`"),
        ] {
            let message = format!(
                "{what} needs all the data before the first step, so it can't be used on a stream; train on files"
            );
            refuse_if(given && self.is_stream(), &message)?;
        }
        for (given, what) in [
            (self.label.is_some(), "--label"),
            (self.weight.is_some(), "--weight"),
            (self.group.is_some(), "--group"),
            (!self.dense_features.0.is_empty(), "--dense-features"),
            (!self.sparse_features.0.is_empty(), "--sparse-features"),
            (!self.features.is_empty(), "[features]"),
        ] {
            let message = format!(
                "a model of histories reads only the user, the item and the time of each event; drop {what}"
            );
            refuse_if(given && has_histories, &message)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn columns(model_def: &str, params: &str) -> Result<Option<EventColumns>> {
        let model_params = params.parse().unwrap();
        Settings { model_def: model_def.into(), model_params, ..Settings::default() }
            .event_columns()
    }

    #[test]
    fn only_the_built_in_models_for_retrieval_take_columns_from_their_parameters() {
        let found = columns("sasrec", "user=0,item=1,time=t,dim=8").unwrap().unwrap();
        assert_eq!((found.user.unwrap(), found.item), ("0".into(), vec!["1".into()]));
        assert!(!columns("two_tower", "item=[a,b]").unwrap().unwrap().is_for_retrieval);
        assert_eq!(columns("model.Mine", "user=u,item=i,time=t"), Ok(None));
        for wrong in ["user=u,item=i", "user=u,item=U,time=t", "user=u,item=[i,j],time=t"] {
            assert!(columns("sasrec", wrong).unwrap_err().message.starts_with("--model-params"));
        }
    }
}
