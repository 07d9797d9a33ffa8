//! The grammar of the PTX that NVRTC emits for kernels without calls, local memory or module-level data.

use super::{Builder, Kernel, Module, Target, Width};
use crate::{Fault, fault};

#[derive(Debug, Clone)]
pub enum Operand<'a> {
    /// A register, a symbol, a label or a number.
    Word(&'a str),
    /// `{a, b}` or `a|b`.
    List(Vec<&'a str>),
    /// `[base+offset]`.
    Address(&'a str, i32),
}

/// A `.shared` or `.param` variable. Dynamic shared memory has no size.
#[derive(Clone, Copy)]
pub struct Variable<'a> {
    pub name: &'a str,
    pub align: usize,
    pub bytes: Option<usize>,
}

struct Tokens<'a> {
    rest: &'a str,
    line: u32,
}

impl<'a> Tokens<'a> {
    /// The next token, or "" at the end.
    fn peek(&mut self) -> &'a str {
        loop {
            let text = self.rest.trim_start();
            let skipped = &self.rest[..self.rest.len() - text.len()];
            self.line += skipped.bytes().filter(|&byte| byte == b'\n').count() as u32;
            self.rest = text;
            if !text.starts_with("//") {
                break;
            }
            self.rest = &text[text.find('\n').unwrap_or(text.len())..];
        }
        let bytes = self.rest.as_bytes();
        let mut end = 0;
        while let Some(&byte) = bytes.get(end) {
            if bytes[end..].starts_with(b"::") {
                end += 2;
            } else if byte.is_ascii_alphanumeric() || b"_$%.-\"".contains(&byte) {
                end += 1;
            } else {
                break;
            }
        }
        &self.rest[..end.max(self.rest.chars().next().map_or(0, char::len_utf8))]
    }

    fn next(&mut self) -> Result<&'a str, Fault> {
        let token = self.peek();
        if token.is_empty() {
            fault!("the module ends too early");
        }
        self.rest = &self.rest[token.len()..];
        Ok(token)
    }

    fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.next().is_ok()
    }

    fn expect(&mut self, token: &str) -> Result<(), Fault> {
        if !self.eat(token) {
            fault!("expected `{token}`, found `{}`", self.peek());
        }
        Ok(())
    }

    fn number<T: std::str::FromStr>(&mut self) -> Result<T, Fault> {
        let token = self.next()?;
        token.parse().map_err(|_| format!("expected a number, found `{token}`").into())
    }

    /// One or more items with commas between them.
    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
        let mut items = vec![item(self)?];
        while self.eat(",") {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn variable(&mut self) -> Result<Variable<'a>, Fault> {
        let align = if self.eat(".align") { Some(self.number()?) } else { None };
        let size = Width::of(self.next()?)?.bytes();
        let name = self.next()?;
        let mut bytes = Some(size);
        if self.eat("[") {
            bytes = if self.peek() == "]" { None } else { Some(size * self.number::<usize>()?) };
            self.expect("]")?;
        }
        Ok(Variable { name, align: align.unwrap_or(size), bytes })
    }

    fn operand(&mut self) -> Result<Operand<'a>, Fault> {
        match self.next()? {
            "{" => {
                let words = self.list(Self::next)?;
                self.expect("}")?;
                Ok(Operand::List(words))
            }
            "[" => {
                let base = self.next()?;
                let offset = if self.eat("+") { self.number()? } else { 0 };
                self.expect("]")?;
                Ok(Operand::Address(base, offset))
            }
            word if self.eat("|") => Ok(Operand::List(vec![word, self.next()?])),
            word => Ok(Operand::Word(word)),
        }
    }

    fn module(&mut self) -> Result<Module, Fault> {
        self.expect(".version")?;
        let version = (self.number::<f32>()? * 10.0).round() as i32;
        self.expect(".target")?;
        let target = match self.next()? {
            "sm_80" => Target::Sm80,
            "sm_90" => Target::Sm90,
            "sm_90a" => Target::Sm90a,
            other => fault!("the target `{other}` is not modelled"),
        };
        self.expect(".address_size")?;
        self.expect("64")?;
        let mut kernels = Vec::new();
        let mut shared = Vec::new();
        while !self.peek().is_empty() {
            match self.next()? {
                ".visible" | ".extern" | ".weak" => {}
                ".entry" => kernels.push(self.kernel(target, &shared)?),
                ".shared" => {
                    shared.push(self.variable()?);
                    self.expect(";")?;
                }
                other => fault!("`{other}` is not modelled"),
            }
        }
        Ok(Module { target, version, kernels })
    }

    fn kernel(&mut self, target: Target, shared: &[Variable<'a>]) -> Result<Kernel, Fault> {
        let mut builder = Builder::new(self.next()?, target, shared);
        self.expect("(")?;
        while self.eat(".param") {
            builder.parameter(self.variable()?);
            self.eat(",");
        }
        self.expect(")")?;
        loop {
            match self.next()? {
                ".maxntid" => builder.kernel.max_threads = self.list(Self::number::<u32>)?.iter().product(),
                ".minnctapersm" => drop(self.number::<u32>()?),
                "{" => break,
                other => fault!("`{other}` is not modelled"),
            }
        }
        let mut depth = 1;
        while depth > 0 {
            match self.next()? {
                "{" => depth += 1,
                "}" => {
                    builder.leave_scope(depth);
                    depth -= 1;
                }
                label if self.eat(":") => builder.label(label),
                first => self.statement(first, depth, &mut builder)?,
            }
        }
        builder.finish()
    }

    fn statement(&mut self, first: &'a str, depth: u32, builder: &mut Builder<'a>) -> Result<(), Fault> {
        match first {
            ".reg" => {
                let width = Width::of(self.next()?)?;
                for name in self.list(Self::next)? {
                    let numbered = self.eat("<");
                    if numbered {
                        self.number::<u32>()?;
                        self.expect(">")?;
                    }
                    builder.declare(name, width, numbered, depth);
                }
            }
            ".shared" => builder.shared.push(self.variable()?),
            ".pragma" => {
                while self.peek() != ";" {
                    self.next()?;
                }
            }
            _ if first.starts_with('.') => fault!("`{first}` is not modelled"),
            _ => {
                let guard = if first == "@" { Some((self.eat("!"), self.next()?)) } else { None };
                let opcode = if guard.is_some() { self.next()? } else { first };
                let operands = if self.peek() == ";" { Vec::new() } else { self.list(Self::operand)? };
                builder.instruction(self.line, guard, opcode, &operands)?;
            }
        }
        self.expect(";")
    }
}

pub fn parse(text: &str) -> Result<Module, Fault> {
    let mut tokens = Tokens { rest: text, line: 1 };
    tokens.module().map_err(|fault| format!("line {}: {fault}", tokens.line).into())
}
