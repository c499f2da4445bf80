//! A pull's values into gRPC frames, and out of them into a worker's memory.

use criterion::{Criterion, Throughput};
use gradhive_core::settings::WirePrecision;
use gradhive_model::floats::Floats;
use gradhive_rpc::proto::{Chunk, ExchangeResponse, exchange_response};
use gradhive_rpc::{Inbound, Outbound, Values};

/// One server's part of a pull.
const VALUES: usize = 1 << 17;

async fn carry(source: Floats, precision: WirePrecision, target: &mut [f32]) {
    let chunks = [Ok(Chunk::of_weights(source, precision, 16))].into_iter();
    let frames = Outbound::new(&exchange_response::Header::default(), chunks);
    let (mut messages, mut values) = (Inbound::new(frames.into_body()), Values::default());
    while let Some(ExchangeResponse { chunk, .. }) = messages.next().await.unwrap() {
        values.add(chunk.unwrap_or_default()).unwrap();
    }
    values.take(target);
}

pub fn codec(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codec");
    group.throughput(Throughput::Elements(VALUES as u64));
    let (source, mut target) = (Floats::new(vec![0.5; VALUES]), vec![0.0; VALUES]);
    let runtime = gradhive_process::runtime(0).unwrap();
    for (name, precision) in [
        ("float32", WirePrecision::Float32),
        ("bf16", WirePrecision::Bf16),
        ("int8", WirePrecision::Int8),
    ] {
        group.bench_function(name, |bencher| {
            bencher
                .iter(|| runtime.block_on(carry(source.part(0..VALUES), precision, &mut target)));
        });
    }
}
