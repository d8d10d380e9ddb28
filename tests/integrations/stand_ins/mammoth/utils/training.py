import torch


@torch.no_grad()
def evaluate(model, dataset):
    model.net.eval()
    accuracies = [], []
    for task, loader in enumerate(dataset.test_loaders):
        told = [] if "class-il" in model.COMPATIBILITY else [task]
        outputs = torch.cat([model(images, *told) for images, _ in loader])
        first, last = dataset.get_offsets(task)
        answers = (
            outputs[:, : model.n_seen_classes].argmax(1),
            outputs[:, first:last].argmax(1) + first,
        )
        for found, predicted in zip(accuracies, answers):
            found.append(100 * (predicted == loader.dataset.targets).double().mean().item())
    model.net.train()
    return accuracies


def train(model, dataset, args):
    for _ in range(dataset.N_TASKS):
        loader, _ = dataset.get_data_loaders()
        model.meta_begin_task(dataset)
        for epoch in range(args.n_epochs):
            losses = [model.meta_observe(*batch, epoch=epoch) for batch in loader]
            print(f"loss {sum(losses) / len(losses):.5f}")
        model.meta_end_task(dataset)
        accuracies = evaluate(model, dataset)["class-il" not in model.COMPATIBILITY]
        print(f"top1 {sum(accuracies) / len(accuracies):.2f}")
