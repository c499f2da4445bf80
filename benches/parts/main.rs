//! Criterion benchmarks of the parts on the hot path, at the sizes of the ctr workload.

mod codec;
mod layers;
mod params;
mod readers;

fn main() {
    gradhive_process::tune_process();
    let mut criterion = criterion::Criterion::default().configure_from_args();
    for group in [params::kernels, params::table, layers::layers, codec::codec, readers::readers] {
        group(&mut criterion);
    }
    criterion.final_summary();
}
