use std::net::IpAddr;
use std::sync::LazyLock;

use ::http::{Extensions, HeaderMap, Method, Request, Uri};

/// A request without its body, as a rule set and its closures see it.
///
/// ```
/// use atomic_limiter::http::{Key, RequestHead};
///
/// #[derive(Clone)]
/// struct User(String);
///
/// let by_user = Key::custom(|request: &RequestHead<'_>| Some(request.extensions.get::<User>()?.0.clone()));
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RequestHead<'a> {
    /// The method.
    pub method: &'a Method,
    /// The URI, less any prefix that a nested router has taken off.
    pub uri: &'a Uri,
    /// The headers.
    pub headers: &'a HeaderMap,
    /// What the server and the outer layers have attached.
    pub extensions: &'a Extensions,
    pub(crate) peer: Option<IpAddr>,
}

impl<'a> RequestHead<'a> {
    /// A request for [`RuleSet::decide_request`](crate::http::RuleSet::decide_request), which has an example.
    pub fn new(
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        peer: Option<IpAddr>,
    ) -> Self {
        static NO_EXTENSIONS: LazyLock<Extensions> = LazyLock::new(Extensions::new);
        Self { method, uri, headers, extensions: &NO_EXTENSIONS, peer }
    }

    #[inline]
    pub(crate) fn from_request<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
            peer: None,
        }
    }

    /// The whole path, with any prefix that a nested router has taken off.
    #[inline]
    pub(crate) fn get_path(&self) -> &'a str {
        #[cfg(feature = "axum")]
        if let Some(original) = self.extensions.get::<axum::extract::OriginalUri>() {
            return original.path();
        }
        self.uri.path()
    }
}
