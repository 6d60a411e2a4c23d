//! Writes the JavaScript that runs a wasm32 program under node: `bindgen MODULE OUTPUT_DIRECTORY`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, module, output_directory] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("expected the arguments MODULE and OUTPUT_DIRECTORY".into());
    };
    let mut bindgen = wasm_bindgen_cli_support::Bindgen::new();
    Ok(bindgen.input_path(module).nodejs(true)?.generate(output_directory)?)
}
