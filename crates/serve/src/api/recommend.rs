//! `POST /v1/models/NAME:recommend`: users in, and the best items for each of them out.

use bytes::Bytes;
use gradhive_model::Retrieval;
use gradhive_score::column_of;
use http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Response, json_response, parse_json};
use crate::refusal::Refusal;
use crate::service::Service;

const EXAMPLE: &str = r#"{"instances": [{"COLUMN": VALUE, …}], "top": 10}"#;
const USUAL_TOP: usize = 10;
/// In one reply.
const MOST_RECOMMENDATIONS: usize = 100_000;
/// Of a user with an item, in one request. They take a few seconds.
const MOST_PAIRS: usize = 1 << 30;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Body<'a> {
    #[serde(borrow)]
    instances: Vec<&'a RawValue>,
    #[serde(borrow)]
    context: Option<&'a RawValue>,
    top: Option<usize>,
    include_seen: Option<bool>,
}

pub(crate) async fn recommend(
    service: &Service,
    name: &str,
    body: Bytes,
) -> Result<Response, Refusal> {
    let pool = service.pool(name, "")?;
    let Some(recommender) = &pool.recommender else {
        return Err(Refusal::invalid(
            "the model has no catalogue to recommend from; post to :predict, or serve sasrec or two_tower",
        ));
    };
    let (place, ranker) = (service.take_places(1)?, &recommender.ranker);
    let items = ranker.items();
    let read = || {
        let mut without_nan = Vec::new();
        let Body { instances, context, top, include_seen } =
            parse_json(&body, &mut without_nan, EXAMPLE)?;
        let top = top.unwrap_or(USUAL_TOP).min(items.ids().len());
        if top == 0 {
            return Err(Refusal::invalid("`top` is 0; ask for at least one item"));
        }
        let most_users = (MOST_RECOMMENDATIONS / top).min((MOST_PAIRS / items.ids().len()).max(1));
        if instances.len() > most_users {
            let message = format!(
                "with this `top` and this catalogue, a request may have {most_users} users; send fewer, or ask for fewer items"
            );
            return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let mut records =
            recommender.reader.decode(recommender.reader.objects(context, &instances)?)?;
        let queries = recommender.complete(&mut records);
        Ok((records, queries, (top, include_seen.unwrap_or(ranker.roles().includes_seen))))
    };
    // A user's history may have to be read from the disk.
    let (records, queries, wanted) = service.work_on(true, read).await?;
    let scores =
        service.score(&pool, (records, vec![Retrieval::USER_VECTORS.to_owned()]), place).await?;

    let (column, are_integers) =
        (column_of(pool.schema(), &ranker.roles().item), items.are_integers());
    let describe = |(rank, (item, score)): (usize, (usize, f32))| {
        let text = String::from_utf8_lossy(items.text(item));
        let value = text
            .parse::<i64>()
            .ok()
            .filter(|_| are_integers)
            .map_or_else(|| text.clone().into(), Value::from);
        // Through its shortest digits, as `gradhive recommend` writes it.
        json!({column: value, "rank": rank, "score": score.to_string().parse::<f64>().ok()})
    };
    let write = || {
        let vectors =
            scores.weights.item_vectors.get().expect("they are made before the weights are used");
        let lists = ranker.recommend((vectors, &scores.outputs), &queries, wanted);
        let lists =
            lists.map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        let lists = Vec::from_iter(
            lists.into_iter().map(|list| Vec::from_iter((1..).zip(list).map(describe))),
        );
        let (version, digest) = (scores.weights.model_version, &scores.weights.digest);
        Ok(json_response(
            StatusCode::OK,
            &json!({"recommendations": lists, "model_version": version, "model_digest": digest}),
        ))
    };
    service.work_on(true, write).await
}
