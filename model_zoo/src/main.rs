//! `gradhive-worker`: the built-in models, built as any plugin is.

mod cnn;
mod dcn_v2;
mod deepfm;
mod din;
mod dlrm;
mod dnn;
mod final_mlp;
mod fm;
mod layers;
mod lr;
mod mmoe;
mod mobilenet_v2;
mod resnet;
mod sasrec;
mod two_tower;
mod vision;
mod wide_deep;
mod xdeepfm;

fn main() -> std::process::ExitCode {
    gradhive_torch::Zoo::new()
        .with("lr", lr::Linear::new)
        .with("wide_deep", wide_deep::WideDeep::new)
        .with("dnn", dnn::Dnn::new)
        .with("fm", fm::Fm::new)
        .with("deepfm", deepfm::DeepFm::new)
        .with("dcn_v2", dcn_v2::DcnV2::new)
        .with("xdeepfm", xdeepfm::XDeepFm::new)
        .with("final_mlp", final_mlp::FinalMlp::new)
        .with("dlrm", dlrm::Dlrm::new)
        .with("din", din::Din::new)
        .with("mmoe", mmoe::Mmoe::new)
        .with("two_tower", two_tower::TwoTower::new)
        .with("sasrec", sasrec::SasRec::new)
        .with("cnn", cnn::Cnn::new)
        .with("resnet", resnet::new)
        .with("mobilenet_v2", mobilenet_v2::new)
        .main()
}
