use std::borrow::Cow;
use std::fmt;

/// Text that an earlier layer puts in a request's extensions, such as the authenticated user or the plan.
/// A rule reads it as the field `attribute:NAME`. Names ignore letter case.
///
/// ```
/// use atomic_limiter::http::Attributes;
///
/// let mut request = http::Request::new(());
/// request.extensions_mut().get_or_insert_default::<Attributes>().insert("user", "ann");
/// assert_eq!(request.extensions().get::<Attributes>().unwrap().get("user"), Some("ann"));
/// ```
#[derive(Clone, Default)]
pub struct Attributes(Vec<(Cow<'static, str>, Cow<'static, str>)>);

impl Attributes {
    /// Sets an attribute, in place of any with this name.
    pub fn insert(
        &mut self,
        name: impl Into<Cow<'static, str>>,
        value: impl Into<Cow<'static, str>>,
    ) {
        let name = name.into();
        self.0.retain(|(known, _)| !known.eq_ignore_ascii_case(&name));
        self.0.push((name, value.into()));
    }

    /// The value of the attribute with this name.
    #[inline]
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, value)| &**value)
    }
}

impl<N: Into<Cow<'static, str>>, V: Into<Cow<'static, str>>> FromIterator<(N, V)> for Attributes {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut attributes = Self::default();
        pairs.into_iter().for_each(|(name, value)| attributes.insert(name, value));
        attributes
    }
}

// The values may be secrets.
impl fmt::Debug for Attributes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}
