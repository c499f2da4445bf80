//! Optimizers as data. The arithmetic is in `gradhive-params`.

use serde::Serialize;

use crate::call::parsed_as_call;
use crate::{Error, Params, Result, unknown_name};

const NAMES: [&str; 8] =
    ["sgd", "adam", "adamw", "amsgrad", "adagrad", "rowwise_adagrad", "rmsprop", "ftrl"];

/// FTRL's `beta` is added to the root of a weight's squared gradients. Those are of a minibatch's mean
/// loss, so they are hundreds of times smaller than the gradients of single records in the paper.
const FTRL_BETA: f64 = 1e-4;
/// The paper's, which was the default of the first release.
const FIRST_FTRL_BETA: f64 = 1.0;

/// How parameters are updated. Parse one as `--optimizer` does:
/// `"adam(learning_rate=1e-3,beta2=0.99)".parse()`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Optimizer {
    #[doc(hidden)]
    #[serde(flatten)]
    pub method: Method,
    #[doc(hidden)]
    pub learning_rate: f64,
    #[doc(hidden)]
    pub weight_decay: f64,
}

/// An update rule with its own settings, named as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "name", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Method {
    Sgd {
        momentum: f64,
        nesterov: bool,
    },
    Adam {
        beta1: f64,
        beta2: f64,
        eps: f64,
        amsgrad: bool,
    },
    AdamW {
        beta1: f64,
        beta2: f64,
        eps: f64,
        amsgrad: bool,
    },
    Adagrad {
        initial_accumulator: f64,
        eps: f64,
    },
    /// One sum for each row of a table, as in FBGEMM. A dense tensor gets plain Adagrad.
    #[serde(rename = "rowwise_adagrad")]
    RowwiseAdagrad {
        initial_accumulator: f64,
        eps: f64,
    },
    RmsProp {
        alpha: f64,
        eps: f64,
        momentum: f64,
        centered: bool,
    },
    Ftrl {
        beta: f64,
        l1: f64,
        l2: f64,
    },
}

impl Optimizer {
    /// Whether the state that `other` keeps means the same to this one.
    #[doc(hidden)]
    pub fn shares_state_with(&self, other: &Self) -> bool {
        use Method::*;
        let family = |method| match method {
            Adam { beta1, beta2, eps, amsgrad } => AdamW { beta1, beta2, eps, amsgrad },
            other => other,
        };
        self.state_slots() == other.state_slots()
            && std::mem::discriminant(&family(self.method))
                == std::mem::discriminant(&family(other.method))
    }

    /// Keeps the defaults of a job that an `earlier` release began, so that it resumes as it would have.
    #[doc(hidden)]
    pub fn keep_defaults_of(&mut self, earlier: &Self) {
        if let (Method::Ftrl { beta, .. }, Method::Ftrl { beta: old, .. }) =
            (&mut self.method, earlier.method)
            && (*beta, old) == (FTRL_BETA, FIRST_FTRL_BETA)
        {
            *beta = old;
        }
    }

    /// Values of state for each dense weight. All state starts at zero.
    #[doc(hidden)]
    pub fn state_slots(&self) -> usize {
        match self.method {
            Method::Sgd { momentum, .. } => usize::from(momentum > 0.0),
            Method::Adagrad { .. } | Method::RowwiseAdagrad { .. } => 1,
            Method::Adam { amsgrad, .. } | Method::AdamW { amsgrad, .. } => {
                2 + usize::from(amsgrad)
            }
            Method::RmsProp { momentum, centered, .. } if momentum > 0.0 || centered => 3,
            Method::RmsProp { .. } => 1,
            Method::Ftrl { .. } => 2,
        }
    }

    /// Values in a table's row of `width` weights, with its state.
    #[doc(hidden)]
    pub fn row_values(&self, width: usize) -> usize {
        match self.method {
            Method::RowwiseAdagrad { .. } => width + 1,
            _ => width * (1 + self.state_slots()),
        }
    }

    fn from_call(name: &str, params: &mut Params) -> Result<Self> {
        let (method, default_rate) = match name {
            "sgd" => (sgd(params)?, 0.01),
            "adam" | "adamw" | "amsgrad" => (adam(name, params)?, 0.001),
            "adagrad" | "rowwise_adagrad" => (adagrad(name, params)?, 0.01),
            "rmsprop" => {
                let method = Method::RmsProp {
                    alpha: params.fraction("alpha", 0.99)?,
                    eps: params.positive("eps", 1e-8)?,
                    momentum: params.fraction("momentum", 0.0)?,
                    centered: params.get("centered", false)?,
                };
                (method, 0.01)
            }
            "ftrl" => {
                let method = Method::Ftrl {
                    beta: params.non_negative("beta", FTRL_BETA)?,
                    l1: params.non_negative("l1", 0.0)?,
                    l2: params.non_negative("l2", 0.0)?,
                };
                (method, 0.1)
            }
            _ => return Err(unknown_name("optimizer", name, NAMES)),
        };
        let short_spelling = params.non_negative("lr", default_rate)?;
        let default_decay = if name == "adamw" { 0.01 } else { 0.0 };
        Ok(Self {
            method,
            learning_rate: params.non_negative("learning_rate", short_spelling)?,
            weight_decay: params.non_negative("weight_decay", default_decay)?,
        })
    }
}

fn sgd(params: &mut Params) -> Result<Method> {
    let (momentum, nesterov) = (params.fraction("momentum", 0.0)?, params.get("nesterov", false)?);
    if nesterov && momentum == 0.0 {
        return Err(Error::input("`nesterov` needs momentum; add momentum=0.9"));
    }
    Ok(Method::Sgd { momentum, nesterov })
}

fn adagrad(name: &str, params: &mut Params) -> Result<Method> {
    let initial_accumulator = params.non_negative("initial_accumulator", 0.0)?;
    let eps = params.positive("eps", 1e-10)?;
    Ok(match name {
        "adagrad" => Method::Adagrad { initial_accumulator, eps },
        _ => Method::RowwiseAdagrad { initial_accumulator, eps },
    })
}

fn adam(name: &str, params: &mut Params) -> Result<Method> {
    let (beta1, beta2) = (params.fraction("beta1", 0.9)?, params.fraction("beta2", 0.999)?);
    let (eps, amsgrad) = (params.positive("eps", 1e-8)?, params.get("amsgrad", name == "amsgrad")?);
    Ok(match name {
        "adamw" => Method::AdamW { beta1, beta2, eps, amsgrad },
        _ => Method::Adam { beta1, beta2, eps, amsgrad },
    })
}

parsed_as_call!(Optimizer);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_optimizer_survives_being_written_and_read() {
        for name in NAMES {
            let optimizer: Optimizer = format!("{name}(lr=0.3,weight_decay=0.1)").parse().unwrap();
            let text = toml::to_string(&optimizer).unwrap();
            assert_eq!(toml::from_str::<Optimizer>(&text).unwrap(), optimizer);
        }
    }

    #[test]
    fn bad_settings_are_named() {
        let message = |text: &str| text.parse::<Optimizer>().unwrap_err().message;
        assert!(message("adma").contains("did you mean `adam`"));
        assert!(message("adam(beta=0.5)").contains("unknown parameter `beta`"));
        assert!(message("adam(beta1=1)").contains("below 1"));
        assert!(message("sgd(nesterov=true)").contains("needs momentum"));
        assert!(message("sgd(lr=1").contains("closing"));
    }
}
