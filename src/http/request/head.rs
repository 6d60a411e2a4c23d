use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use ::http::{Extensions, HeaderMap, Method, Request, Uri};

pub type Extractor<T> = Arc<dyn Fn(&RequestHead<'_>) -> T + Send + Sync>;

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
    /// It stands in for `uri`, which is then not converted unless a closure may read it.
    #[cfg(feature = "actix")]
    pub(crate) actix_uri: Option<&'a actix_web::http::Uri>,
}

/// Reads a part of the URI, in whichever version of `http` the request has it.
macro_rules! read_uri {
    ($head:expr, |$uri:ident| $read:expr) => {{
        #[cfg(feature = "actix")]
        if let Some($uri) = $head.actix_uri {
            return $read;
        }
        let $uri = $head.uri;
        $read
    }};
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
        Self {
            method,
            uri,
            headers,
            extensions: &NO_EXTENSIONS,
            peer,
            #[cfg(feature = "actix")]
            actix_uri: None,
        }
    }

    #[inline]
    pub(crate) fn from_request<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
            peer: None,
            #[cfg(feature = "actix")]
            actix_uri: None,
        }
    }

    /// The whole path, with any prefix that a nested router has taken off.
    #[inline]
    pub(crate) fn get_path(&self) -> &'a str {
        #[cfg(feature = "axum")]
        if let Some(original) = self.extensions.get::<axum::extract::OriginalUri>() {
            return original.path();
        }
        read_uri!(self, |uri| uri.path())
    }

    pub(crate) fn get_query(&self) -> &'a str {
        read_uri!(self, |uri| uri.query().unwrap_or_default())
    }

    pub(crate) fn get_authority(&self) -> Option<&'a str> {
        read_uri!(self, |uri| uri.authority().map(|authority| authority.as_str()))
    }
}
