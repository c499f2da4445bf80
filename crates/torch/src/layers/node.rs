//! Puts a layer of ours in autograd's graph, for which `tch` has no call. `node.cpp` is the other half.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::ManuallyDrop;

use gradhive_model::engine::guarded;
use tch::{Kind, Tensor};
use torch_sys::C_tensor;

/// A layer's input, weight and bias.
pub(super) type Three<T> = [T; 3];

/// What a layer does in the backward pass.
pub(super) trait Backward: Send + 'static {
    /// The gradients, from the `slopes` of the loss at `output`. The first only if it `is_wanted`.
    fn gradients(
        &self,
        inputs: &Three<Tensor>,
        output: &Tensor,
        slopes: &Tensor,
        is_wanted: bool,
    ) -> Three<Option<Tensor>>;

    /// The layer as libtorch's operations, whose gradients have gradients in turn.
    fn in_libtorch(inputs: &Three<Tensor>) -> Tensor;
}

#[repr(C)]
struct Call {
    inputs: Three<*mut C_tensor>,
    output: *mut C_tensor,
    slopes: *mut C_tensor,
    wanted: Three<bool>,
    /// Whether the backward pass will be differentiated itself.
    is_recorded: bool,
    gradients: Three<*mut C_tensor>,
}

struct State<B> {
    layer: B,
    failure: CString,
}

unsafe extern "C" {
    fn gradhive_attach(
        output: *const C_tensor,
        inputs: *const *const C_tensor,
        state: *mut c_void,
        compute: unsafe extern "C" fn(*mut c_void, *mut Call) -> *const c_char,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> *const c_char;
}

/// Makes `output`, which no other tensor shares, the result of `layer` on `inputs`. Panics, as
/// `tch` does, if autograd refuses one of them.
pub(super) fn attach<B: Backward>(output: Tensor, inputs: Three<&Tensor>, layer: B) -> Tensor {
    let state = Box::into_raw(Box::new(State { layer, failure: CString::default() })).cast();
    let inputs = inputs.map(Tensor::as_ptr);
    // SAFETY: the tensors outlive the call, and both functions get the state of their own type.
    let failure = unsafe {
        gradhive_attach(output.as_ptr(), inputs.as_ptr(), state, compute::<B>, release::<B>)
    };
    // SAFETY: it is a C string, which this thread has not replaced yet.
    assert!(failure.is_null(), "{}", unsafe { CStr::from_ptr(failure) }.to_string_lossy());
    output
}

unsafe extern "C" fn release<B>(state: *mut c_void) {
    // SAFETY: `attach` made the box, and the node calls this once, last.
    drop(unsafe { Box::from_raw(state.cast::<State<B>>()) });
}

unsafe extern "C" fn compute<B: Backward>(state: *mut c_void, call: *mut Call) -> *const c_char {
    // SAFETY: the node holds its lock, so nothing else uses either.
    let (state, call) = unsafe { (&mut *state.cast::<State<B>>(), &mut *call) };
    // SAFETY: the node keeps its tensors until this returns.
    let borrow = |tensor| unsafe { Tensor::clone_from_ptr(tensor) };
    let found = guarded(|| {
        let (inputs, slopes) = (call.inputs.map(borrow), borrow(call.slopes));
        Ok(match call.is_recorded {
            true => recorded::<B>(&inputs, &slopes, call.wanted),
            false => state.layer.gradients(&inputs, &borrow(call.output), &slopes, call.wanted[0]),
        })
    });
    match found {
        Ok(gradients) => {
            let give = |tensor: Tensor| ManuallyDrop::new(tensor).as_mut_ptr();
            call.gradients = gradients.map(|own| own.map_or(std::ptr::null_mut(), give));
            std::ptr::null()
        }
        Err(error) => {
            state.failure = CString::new(error.to_string()).unwrap_or_default();
            state.failure.as_ptr()
        }
    }
}

fn recorded<B: Backward>(
    inputs: &Three<Tensor>,
    slopes: &Tensor,
    wanted: Three<bool>,
) -> Three<Option<Tensor>> {
    // The slopes may depend on the inputs, but not on these.
    let aliases = inputs.each_ref().map(Tensor::alias);
    let total = (B::in_libtorch(&aliases) * slopes).sum(Kind::Float);
    let sources = Vec::from_iter((0..3).filter(|&at| wanted[at]).map(|at| &aliases[at]));
    let mut found = Tensor::run_backward(&[total], &sources, true, true).into_iter();
    wanted.map(|is_wanted| is_wanted.then(|| found.next()).flatten())
}
