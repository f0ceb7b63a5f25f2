"""Every membership attack, on MLPs that overfit 10,000 images of Fashion-MNIST."""

import labeldp_jax as ldp
from experiments import recording

TRAINING = {"method": "none", "model": "mlp", "epochs": 25, "batch_size": 128}


def main() -> None:
    options = recording.begin(recording.parser(__doc__))
    x, y = ldp.data.read("fashion_mnist").train
    found = ldp.audit.membership(x, y, classes=10, validation_fraction=0, **TRAINING)
    rows = [
        {
            "Attack": name,
            "AUC": f"{attack['auc']:.3f}",
            "TPR at 1% FPR": f"{attack['tpr_at_1_percent_fpr']:.1%}",
            "TPR at 0.1% FPR": f"{attack['tpr_at_0.1_percent_fpr']:.2%}",
        }
        for name, attack in found.attacks.items()
    ]
    recording.publish(options, "membership", recording.markdown(rows))


if __name__ == "__main__":
    main()
