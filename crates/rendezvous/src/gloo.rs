//! The store through which Horovod's Gloo backend connects its ranks: PUT and GET of `/SCOPE/KEY`.
//!
//! Horovod sends no credentials, so this shares nothing with the meeting's own store.

use axum::Router;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri};
use bytes::Bytes;

use crate::service::Service;

pub(crate) fn routes(service: Service) -> Router {
    Router::new().fallback(serve).with_state(service)
}

async fn serve(
    State(service): State<Service>,
    method: Method,
    uri: Uri,
    body: Bytes,
) -> (StatusCode, Bytes) {
    service.with(|session, _| {
        let (store, key) = (&mut session.attempt.gloo, uri.path());
        let status = match method {
            Method::GET => {
                return store.get(key).map_or((StatusCode::NOT_FOUND, Bytes::new()), |value| {
                    (StatusCode::OK, value)
                });
            }
            Method::PUT => store
                .put(key.to_owned(), &body)
                .map_or(StatusCode::INSUFFICIENT_STORAGE, |()| StatusCode::OK),
            // A rank says that it is done with a scope. Others may still be reading it.
            Method::DELETE => StatusCode::OK,
            _ => StatusCode::METHOD_NOT_ALLOWED,
        };
        (status, Bytes::new())
    })
}
