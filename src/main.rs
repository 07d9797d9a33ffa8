fn main() -> std::process::ExitCode {
    segno::main()
}
