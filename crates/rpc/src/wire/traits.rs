//! The [`Wire`] trait, for plain values and collections, and the macros that give it to other types.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::Bytes;
use tonic::Status;

/// A value that travels as the protobuf field `F`.
pub trait Wire<F>: Sized {
    /// The field.
    fn to_wire(&self) -> F;

    /// The value, or INVALID_ARGUMENT if the field holds none.
    fn from_wire(field: F) -> Result<Self, Status>;
}

/// Protobuf lets any message or choice be left out. This refuses that for the one called `name`.
pub fn required<T>(field: Option<T>, name: &str) -> Result<T, Status> {
    field.ok_or_else(|| Status::invalid_argument(format!("the message has no valid {name}")))
}

/// Gives [`Wire`] to a struct whose fields have the names of the message's. It fails to compile
/// unless every field of both is listed.
#[macro_export]
macro_rules! wire_struct {
    ($own:ty as $message:ty { $($field:ident),* $(,)? }) => {
        impl $crate::Wire<$message> for $own {
            fn to_wire(&self) -> $message {
                type Message = $message;
                Message { $($field: $crate::Wire::to_wire(&self.$field)),* }
            }

            fn from_wire(message: $message) -> Result<Self, $crate::Status> {
                Ok(Self { $($field: $crate::Wire::from_wire(message.$field)?),* })
            }
        }
        $crate::wire_required!($own as $message);
    };
}

/// Lets a type that travels as a message fill a field which must hold one.
#[macro_export]
macro_rules! wire_required {
    ($own:ty as $message:ty) => {
        impl $crate::Wire<Option<$message>> for $own {
            fn to_wire(&self) -> Option<$message> {
                Some($crate::Wire::to_wire(self))
            }

            fn from_wire(field: Option<$message>) -> Result<Self, $crate::Status> {
                $crate::Wire::from_wire($crate::required(field, stringify!($own))?)
            }
        }
    };
}

/// Gives [`Wire`] to an enum whose variants have the names of the protobuf enum's.
#[macro_export]
macro_rules! wire_enum {
    ($own:ty as $numbered:ty { $($variant:ident),* $(,)? }) => {
        impl $crate::Wire<i32> for $own {
            fn to_wire(&self) -> i32 {
                match self {
                    $(Self::$variant => <$numbered>::$variant.into()),*
                }
            }

            fn from_wire(number: i32) -> Result<Self, $crate::Status> {
                let variant = [$(Self::$variant),*]
                    .into_iter()
                    .find(|variant| $crate::Wire::<i32>::to_wire(variant) == number);
                $crate::required(variant, stringify!($own))
            }
        }
    };
}

macro_rules! as_themselves {
    ($($own:ty),*) => {$(
        impl Wire<$own> for $own {
            fn to_wire(&self) -> Self {
                self.to_owned()
            }

            fn from_wire(field: Self) -> Result<Self, Status> {
                Ok(field)
            }
        }
    )*};
}
as_themselves!(bool, u32, u64, f32, f64, String);

macro_rules! widened {
    ($($own:ty as $wider:ty),*) => {$(
        impl Wire<$wider> for $own {
            fn to_wire(&self) -> $wider {
                *self as $wider
            }

            fn from_wire(field: $wider) -> Result<Self, Status> {
                required(field.try_into().ok(), stringify!($own))
            }
        }
    )*};
}
widened!(u16 as u32, usize as u64);

macro_rules! as_repeated {
    ($($collection:ident $(: $bound:ident)?),*) => {$(
        impl<F, T: Wire<F> $(+ $bound)?> Wire<Vec<F>> for $collection<T> {
            fn to_wire(&self) -> Vec<F> {
                self.iter().map(T::to_wire).collect()
            }

            fn from_wire(items: Vec<F>) -> Result<Self, Status> {
                items.into_iter().map(T::from_wire).collect()
            }
        }
    )*};
}
as_repeated!(Vec, VecDeque, BTreeSet: Ord);

impl<const N: usize> Wire<Vec<f64>> for [f64; N] {
    fn to_wire(&self) -> Vec<f64> {
        self.to_vec()
    }

    fn from_wire(items: Vec<f64>) -> Result<Self, Status> {
        required(items.try_into().ok(), "count of numbers")
    }
}

impl<F, T: Wire<F>> Wire<Option<F>> for Option<T> {
    fn to_wire(&self) -> Option<F> {
        self.as_ref().map(T::to_wire)
    }

    fn from_wire(field: Option<F>) -> Result<Self, Status> {
        field.map(T::from_wire).transpose()
    }
}

impl<F, T: Wire<F>> Wire<BTreeMap<String, F>> for BTreeMap<String, T> {
    fn to_wire(&self) -> BTreeMap<String, F> {
        self.iter().map(|(key, value)| (key.clone(), value.to_wire())).collect()
    }

    fn from_wire(map: BTreeMap<String, F>) -> Result<Self, Status> {
        map.into_iter().map(|(key, value)| Ok((key, T::from_wire(value)?))).collect()
    }
}

impl Wire<Bytes> for PathBuf {
    fn to_wire(&self) -> Bytes {
        Bytes::copy_from_slice(self.as_os_str().as_bytes())
    }

    fn from_wire(bytes: Bytes) -> Result<Self, Status> {
        Ok(OsStr::from_bytes(&bytes).into())
    }
}
