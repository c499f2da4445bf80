//! `gradhive-ps`.

#[global_allocator]
static ALLOCATOR: gradhive_launch::ThreadBuffers = gradhive_launch::ThreadBuffers;

fn main() -> std::process::ExitCode {
    gradhive_launch::exit_with(gradhive_ps::run(gradhive_launch::parse_args()))
}
