//! `gradhive-worker`: the built-in models, built as any plugin is.

mod cnn;
mod deepfm;
mod layers;
mod lr;
mod wide_deep;

fn main() -> std::process::ExitCode {
    gradhive_torch::Zoo::new()
        .with("lr", lr::Linear::new)
        .with("wide_deep", wide_deep::WideDeep::new)
        .with("deepfm", deepfm::DeepFm::new)
        .with("cnn", cnn::Cnn::new)
        .main()
}
