//! SPIR-V for Vulkan. naga's breaks two of Vulkan's rules, so it is translated here and mended.

use std::collections::{HashMap, HashSet};

use naga::back::spv;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use spirv::{Decoration, MemoryAccess, MemoryModel, Op, StorageClass};

const HEADER_WORDS: usize = 5;

struct Instruction {
    op: Op,
    operands: Vec<u32>,
}

/// With no checks of indices, loops or divisors.
pub(crate) fn translate(module: &naga::Module) -> Result<Vec<u32>, String> {
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
    validator.subgroup_stages(naga::valid::ShaderStages::COMPUTE);
    validator.subgroup_operations(naga::valid::SubgroupOperationSet::all());
    let info = validator.validate(module).map_err(|error| format!("{error:?}"))?;
    let options = spv::Options {
        // That of Vulkan 1.1.
        lang_version: (1, 3),
        flags: spv::WriterFlags::empty(),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        use_storage_input_output_16: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let words = spv::write_vec(module, &info, &options, None).map_err(|error| error.to_string())?;

    let (header, mut rest) = words.split_at(HEADER_WORDS);
    let mut instructions = Vec::new();
    while let Some(&first) = rest.first() {
        let own = rest.split_off(..first as usize >> 16).expect("naga's instructions are whole");
        let op = Op::from_u32(first & 0xffff).expect("naga has the same list");
        instructions.push(Instruction { op, operands: own[1..].to_vec() });
    }
    drop_needless_layouts(&mut instructions);
    publish_workgroup_accesses(&mut instructions);
    let encoded = instructions.into_iter().flat_map(|Instruction { op, operands }| {
        [(1 + operands.len() as u32) << 16 | op as u32].into_iter().chain(operands)
    });
    Ok(header.iter().copied().chain(encoded).collect())
}

/// naga gives every array a stride and every member an offset. Only types in buffers may have them.
fn drop_needless_layouts(instructions: &mut Vec<Instruction>) {
    let is_buffer = |class| {
        class == StorageClass::StorageBuffer as u32 || class == StorageClass::PushConstant as u32
    };
    // A type is declared after its parts.
    let mut in_buffers = HashSet::new();
    for Instruction { op, operands } in instructions.iter().rev() {
        match (op, &operands[..]) {
            (Op::TypePointer, &[_, class, pointee]) if is_buffer(class) => {
                in_buffers.insert(pointee);
            }
            (Op::TypeStruct | Op::TypeArray | Op::TypeRuntimeArray, [id, parts @ ..])
                if in_buffers.contains(id) =>
            {
                in_buffers.extend(parts);
            }
            _ => {}
        }
    }
    instructions.retain(|Instruction { op, operands }| match (op, &operands[..]) {
        (Op::Decorate, &[id, what, ..]) if what == Decoration::ArrayStride as u32 => {
            in_buffers.contains(&id)
        }
        (Op::MemberDecorate, &[id, _, what, ..]) if what == Decoration::Offset as u32 => {
            in_buffers.contains(&id)
        }
        _ => true,
    });
}

/// Cooperative matrices bring in Vulkan's memory model, under which a barrier orders only the accesses
/// that say so. naga marks none.
fn publish_workgroup_accesses(instructions: &mut [Instruction]) {
    let operands_of = |op| instructions.iter().find(|it| it.op == op).map(|it| &it.operands);
    let model = operands_of(Op::MemoryModel).map(|operands| operands[1]);
    // The constant that names the workgroup as a scope.
    let scope = operands_of(Op::ControlBarrier).map(|operands| operands[0]);
    let Some(scope) = scope.filter(|_| model == Some(MemoryModel::Vulkan as u32)) else { return };

    let marked =
        |access: MemoryAccess| [(access | MemoryAccess::NON_PRIVATE_POINTER).bits(), scope];
    let mut classes = HashMap::new();
    let mut shared_pointers = HashSet::new();
    for Instruction { op, operands } in instructions {
        match (op, &operands[..]) {
            (Op::TypePointer, &[id, class, _]) => {
                classes.insert(id, class);
            }
            (Op::Variable | Op::AccessChain, &[pointer_type, id, ..])
                if classes[&pointer_type] == StorageClass::Workgroup as u32 =>
            {
                shared_pointers.insert(id);
            }
            (Op::Load | Op::CooperativeMatrixLoadKHR, [_, _, pointer, ..])
                if shared_pointers.contains(pointer) =>
            {
                operands.extend(marked(MemoryAccess::MAKE_POINTER_VISIBLE));
            }
            (Op::Store | Op::CooperativeMatrixStoreKHR, [pointer, ..])
                if shared_pointers.contains(pointer) =>
            {
                operands.extend(marked(MemoryAccess::MAKE_POINTER_AVAILABLE));
            }
            _ => {}
        }
    }
}
