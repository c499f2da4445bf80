//! Serves a job's page. Nothing here can change the job.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderName};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use gradhive_rpc::Token;

use crate::Report;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
/// The same for every job, so they need no token.
const ASSETS: [(&str, &str, &str); 7] = [
    ("/page.js", SCRIPT, include_str!("../page/page.js")),
    ("/charts.js", SCRIPT, include_str!("../page/charts.js")),
    ("/text.js", SCRIPT, include_str!("../page/text.js")),
    ("/page.css", STYLE, include_str!("../page/page.css")),
    ("/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
    ("/uplot.js", SCRIPT, include_str!("../page/uplot/uPlot.iife.min.js")),
    ("/uplot.css", STYLE, include_str!("../page/uplot/uPlot.min.css")),
];
const SAFEGUARDS: [(HeaderName, &str); 4] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    // The address holds the token.
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
];
const REFUSAL: &str = "This page needs the job's token. Open the whole address that gradhive printed, \
                       or get it again from `gradhive status JOB` or `gradhive dashboard JOB`.\n";

/// What opens the page that listens on `addr`, from this machine.
pub fn address(mut addr: SocketAddr, token: &Token) -> String {
    match addr.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => addr.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => addr.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    format!("http://{addr}/?token={}", token.for_viewing())
}

fn parameter(request: &Request, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

fn is_admitted(request: &Request, token: &Token) -> bool {
    let header = request.headers().get(header::AUTHORIZATION);
    let bearer = header.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let given = bearer.map(str::to_owned).or_else(|| parameter(request, "token"));
    given.is_some_and(|given| token.lets_view(&given))
}

/// The page. Given true, `look` waits a moment for the job's end, so that the page sees it.
pub fn routes<F: Future<Output = Report> + Send + 'static>(
    token: Token,
    look: impl Fn(bool) -> F + Clone + Send + Sync + 'static,
) -> Router {
    let guard = move |request: Request, next: Next| {
        let is_admitted = is_admitted(&request, &token);
        async move {
            match is_admitted {
                true => next.run(request).await,
                false => {
                    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], REFUSAL)
                        .into_response()
                }
            }
        }
    };
    let state = move |request: Request| {
        let report = look(parameter(&request, "wait").is_some());
        async move { answer("application/json", report.await.to_page_json().to_string()) }
    };
    let page = async || answer("text/html; charset=utf-8", include_str!("../page/index.html"));
    let guarded =
        Router::new().route("/", get(page)).route("/state", get(state)).route_layer(from_fn(guard));
    ASSETS.into_iter().fold(guarded, |routes, (path, kind, text)| {
        routes.route(path, get(async move || answer(kind, text)))
    })
}

fn answer(kind: &'static str, body: impl IntoResponse) -> Response {
    ([(header::CONTENT_TYPE, kind)], SAFEGUARDS, body).into_response()
}
