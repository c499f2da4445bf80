// A node of autograd's graph whose gradients Rust computes. See node.rs, which declares the same types.

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

namespace {

using at::Tensor;
using namespace torch::autograd;

constexpr size_t INPUTS = 3;

struct Call {
  const Tensor* inputs[INPUTS];
  const Tensor* output;
  const Tensor* slopes;
  bool wanted[INPUTS];
  bool is_recorded;
  // Rust sets these, and they are then ours to delete.
  Tensor* gradients[INPUTS];
};

// Returns null, or a message that lives as long as `state`.
using Compute = const char* (*)(void* state, Call* call);
using Release = void (*)(void* state);

struct RustBackward : Node {
  RustBackward(void* state, Compute compute, Release release)
      : state(state, release), compute(compute) {}

  variable_list apply(variable_list&& slopes) override {
    std::lock_guard<std::mutex> lock(mutex_);
    variable_list gradients(INPUTS);
    if (!slopes[0].defined()) return gradients;
    Tensor held[INPUTS], result = output.unpack(shared_from_this());
    Call call{{}, &result, &slopes[0], {}, c10::GradMode::is_enabled(), {}};
    for (size_t at = 0; at < INPUTS; ++at) {
      held[at] = inputs[at].unpack();
      call.inputs[at] = &held[at];
      call.wanted[at] = task_should_compute_output(at);
    }
    const char* failure = compute(state.get(), &call);
    TORCH_CHECK(failure == nullptr, failure);
    for (size_t at = 0; at < INPUTS; ++at) {
      std::unique_ptr<Tensor> gradient(call.gradients[at]);
      if (gradient) gradients[at] = std::move(*gradient);
    }
    return gradients;
  }

  void release_variables() override {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto& input : inputs) input.reset_data();
    output.reset_data();
  }

  std::unique_ptr<void, Release> state;
  Compute compute;
  SavedVariable inputs[INPUTS], output;
};

}  // namespace

// Makes `output`, which is new, depend on `inputs`. Takes `state` in any case. Returns null, or a
// message that lives until this thread's next call.
extern "C" const char* gradhive_attach(const Tensor* output, const Tensor* const* inputs,
                                       void* state, Compute compute, Release release) noexcept try {
  std::shared_ptr<RustBackward> node(new RustBackward(state, compute, release), deleteNode);
  if (!c10::GradMode::is_enabled()) return nullptr;
  auto edges = collect_next_edges(*inputs[0], *inputs[1], *inputs[2]);
  auto is_valid = [](const Edge& edge) { return edge.is_valid(); };
  if (std::none_of(edges.begin(), edges.end(), is_valid)) return nullptr;
  node->set_next_edges(std::move(edges));
  impl::set_gradient_edge(*output, {node, node->add_input_metadata(*output)});
  for (size_t at = 0; at < INPUTS; ++at) node->inputs[at] = SavedVariable(*inputs[at], false);
  node->output = SavedVariable(*output, true);
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string message;
  auto* own = dynamic_cast<const c10::Error*>(&error);
  message = own ? own->what_without_backtrace() : error.what();
  return message.c_str();
}
