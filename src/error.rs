use alloc::string::{String, ToString};
use core::fmt;

/// A rate, policy, configuration or snapshot that cannot be used. The message names the value and the cause.
///
/// ```
/// use atomic_limiter::Rate;
///
/// let error = "1,000/s".parse::<Rate>().unwrap_err();
/// assert!(error.to_string().contains("comma"));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError(String);

impl ConfigError {
    pub(crate) fn new(value: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self(format_args!("invalid {value}: {cause}").to_string())
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

// `unwrap` and `?` in `main` print this form, so it stays as readable as the message.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl core::error::Error for ConfigError {}

/// What a `const` constructor can report; its `try_` twin adds the value.
pub(crate) type Checked<T> = Result<T, &'static str>;

#[track_caller]
pub(crate) const fn unwrap_checked<T: Copy>(checked: Checked<T>) -> T {
    match checked {
        Ok(value) => value,
        Err(cause) => panic!("{}", cause),
    }
}
