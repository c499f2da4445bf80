//! Turns an error of a model's code into one that fails the job.

pub(crate) fn in_model(error: crate::Error) -> gradhive_core::Error {
    gradhive_core::Error::failed(error).within("the model")
}
