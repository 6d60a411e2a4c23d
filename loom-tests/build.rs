fn main() {
    for cfg in ["atomic_limiter_loom", "feature=\"std\"", "feature=\"keyed\"", "feature=\"serde\""]
    {
        println!("cargo::rustc-cfg={cfg}");
    }
}
