export function mount() {}
export function setModels() {}
